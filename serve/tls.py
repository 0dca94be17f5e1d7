"""TLS: vLLM's --ssl-* flags, and accepting connections without letting unfinished handshakes take every open file."""

import argparse
import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable
from typing import NoReturn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("TLS").add_argument
    add("--ssl-certfile", metavar="FILE", help="serve HTTPS with this PEM certificate, followed by its chain")
    add("--ssl-keyfile", metavar="FILE", help="its private key, unless that is in the same file")
    add("--ssl-cert-reqs", type=int, choices=(0, 1, 2), default=0, help="clients' certificates: 1 optional, 2 required")
    add("--ssl-ca-certs", metavar="FILE", help="the authorities that may sign clients' certificates")
    add("--ssl-ciphers", metavar="LIST", help="an OpenSSL cipher list, for TLS 1.2")


def context_of(args: argparse.Namespace) -> ssl.SSLContext | None:
    """The context that the flags ask for, if any. A ValueError names the flag at fault."""
    given = {name: value for name, value in vars(args).items() if name.startswith("ssl_") and value not in (None, 0)}
    if not given:
        return None
    flags = {name: f"--{name.replace('_', '-')} {value}" for name, value in given.items()}
    if not args.ssl_certfile:
        raise ValueError(f"{next(iter(flags.values()))} needs a certificate in --ssl-certfile")
    if args.ssl_cert_reqs and not args.ssl_ca_certs:
        raise ValueError("--ssl-cert-reqs needs --ssl-ca-certs")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(args.ssl_cert_reqs)
    steps: dict[tuple[str, ...], Callable[[], None]] = {
        ("ssl_certfile", "ssl_keyfile"): lambda: context.load_cert_chain(
            args.ssl_certfile, args.ssl_keyfile, _password
        ),
        ("ssl_ca_certs",): lambda: context.load_verify_locations(args.ssl_ca_certs),
        ("ssl_ciphers",): lambda: context.set_ciphers(args.ssl_ciphers),
    }
    for names, step in steps.items():
        if used := [flags[name] for name in names if name in flags]:
            try:
                step()
            except OSError as error:
                cause = "a certificate and its key are needed, as PEM" if "PEM lib" in str(error) else error
                raise ValueError(f"{' with '.join(used)} cannot be used: {cause}") from None
    return context


def _password() -> NoReturn:
    raise OSError("the key is encrypted, and a server cannot ask for its password")


async def accept_forever(
    listener: socket.socket, protocol: Callable[[], asyncio.Protocol], context: ssl.SSLContext, most: int
) -> NoReturn:
    """Hands each connection to a new `protocol`. Beyond `most` unfinished handshakes, the oldest is given up."""
    loop = asyncio.get_running_loop()
    handshakes: dict[asyncio.Task[None], None] = {}  # the oldest first

    async def handshake(connection: socket.socket) -> None:
        with contextlib.suppress(OSError):  # it spoke plain HTTP, had no valid certificate, or left
            await loop.connect_accepted_socket(protocol, connection, ssl=context)

    listener.setblocking(False)
    try:
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError:  # such as no open file to spare
                await asyncio.sleep(0.1)
                continue
            if len(handshakes) >= most:
                del handshakes[oldest := next(iter(handshakes))]
                oldest.cancel()
            handshakes[task := asyncio.create_task(handshake(connection))] = None
            task.add_done_callback(lambda done: handshakes.pop(done, None))
            await asyncio.sleep(0)  # the task takes the socket over, and other requests get their turn
    finally:
        for task in handshakes:
            task.cancel()
