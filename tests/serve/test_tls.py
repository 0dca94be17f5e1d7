"""HTTPS, from the server's command to real clients."""

import contextlib
import http.client
import re
import ssl
import time
from urllib.parse import urlsplit

import openai
import psutil
import pytest
import trustme

from jgdn.checkpoint.locate import DEMO
from tests.serve.process import running_server
from tests.serve.test_connections import connections
from tests.serve.test_flags import launch, refusal


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    authority, folder = trustme.CA(), tmp_path_factory.mktemp("tls")
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca")
    issued.cert_chain_pems[0].write_to_path(folder / "cert")
    issued.private_key_pem.write_to_path(folder / "key")
    authority.issue_cert("other").private_key_pem.write_to_path(folder / "other-key")
    authority.folder, authority.flags = folder, f"--ssl-certfile {folder}/cert --ssl-keyfile {folder}/key"
    return authority


def trusting(authority, signer=None):
    authority.configure_trust(context := ssl.create_default_context())
    if signer:
        signer.issue_cert("client").configure_cert(context)
    return context


def test_https_serves_clients_with_a_certificate_and_outlasts_those_that_never_shake_hands(authority):
    flags = f"{authority.flags} --ssl-ca-certs {authority.folder}/ca --ssl-cert-reqs 2 --shutdown-timeout 0".split()
    with running_server(str(DEMO), *flags, module="tests.serve.scripted", files=256) as server:
        assert server.url.startswith("https://")
        address = urlsplit(server.url).netloc
        for refused in (
            http.client.HTTPConnection(address),
            *(http.client.HTTPSConnection(address, context=trusting(authority, by)) for by in (None, trustme.CA())),
        ):
            with contextlib.closing(refused), pytest.raises((OSError, http.client.HTTPException)):
                refused.request("GET", "/health")
                refused.getresponse()
        transport = openai.DefaultHttpxClient(verify=trusting(authority, authority), trust_env=False)
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=transport, max_retries=0)
        with connections(server, 300, b""), client:
            start = time.monotonic()
            messages = [{"role": "user", "content": "Hi"}]
            chunks = client.chat.completions.create(
                model=str(DEMO), messages=messages, reasoning_effort="none", stream=True
            )
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "one two three"
            assert time.monotonic() - start < 10 and psutil.Process(server.process.pid).num_fds() < 128
        server.process.terminate()
        assert server.process.wait(10) == 0
        lines = server.log.read_text().splitlines()
        assert len(lines) < 8 and all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d (INFO|WARNING) ", x) for x in lines)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--ssl-certfile {0}/absent", "/absent cannot be used: [Errno 2] No such file"),
        ("--ssl-certfile {0}/cert", "a certificate and its key are needed"),
        ("--ssl-certfile {0}/cert --ssl-keyfile {0}/other-key", "key values mismatch"),
        ("--ssl-certfile ''", "needs a certificate"),
        ("{1} --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("{1} --ssl-ciphers rot13", "--ssl-ciphers rot13 cannot be used"),
        ("{1} -dp 2", "not supported with replicas"),
    ],
)
def test_tls_that_cannot_work_stops_start_up(authority, capsys, line, words):
    assert words in refusal(capsys, "demo " + line.format(authority.folder, authority.flags))


def test_the_ciphers_are_those_asked_for(authority):
    cipher = "ECDHE-ECDSA-AES256-GCM-SHA384"
    given = launch(f"demo {authority.flags} --ssl-ciphers {cipher} --ssl-ca-certs {authority.folder}/ca")
    assert [each["name"] for each in given.tls.get_ciphers() if each["protocol"] != "TLSv1.3"] == [cipher]
    assert given.notes[0].startswith("--ssl-ca-certs has no effect") and launch("demo").tls is None
