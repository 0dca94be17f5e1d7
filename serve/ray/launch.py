"""Several engines behind one address, on Ray Serve: python -m serve.replicas [MODEL] --num-replicas N [flags]."""

import contextlib
import importlib.util
import logging
import os
import signal
import sys
import threading
from collections.abc import Sequence
from unittest import mock

from jgdn.engine.options import Options, from_arguments
from serve.app import claim_port, configure_logging, url_of
from serve.settings import Settings, argument_parser, positive

log = logging.getLogger("jgdn.serve")

APPLICATION = "jgdn"


def start_local_ray() -> None:
    """A Ray that listens on loopback alone and contacts nothing beyond this machine. Call it before importing ray."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name, this keeps Ray on loopback on Linux too
    import ray

    # With the dashboard and usage statistics both off, Ray still starts the dashboard's process, which asks the AWS,
    # Azure and Google metadata services where it runs. No option stops that, and Serve does not need the process.
    # Looking for TPUs can ask Google's too.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(address="local", include_dashboard=False, resources={"TPU": 0}, object_store_memory=2**30)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser("python -m serve.replicas", "Serve replicas of a model behind one address, on Ray Serve.")
    add = parser.add_argument_group("replicas").add_argument
    add("--num-replicas", type=positive, default=2, metavar="N", help="(default: %(default)s)")
    add("--ray-address", metavar="ADDRESS", help="join this cluster, or `auto` (default: start a local Ray)")
    add("--gpus-per-replica", type=float, metavar="N", help="(default: the tensor-parallel size, if Ray has GPUs)")
    args = parser.parse_args(argv)
    settings, options = Settings.from_arguments(args), from_arguments(args)
    try:
        Options(**options)
    except ValueError as error:
        parser.error(str(error))
    if importlib.util.find_spec("ray") is None:
        sys.exit("Replicas need Ray Serve, which the `ray` extra installs: pip install '.[ray]'")
    configure_logging()
    with claim_port(args.host, args.port, settings) as listener:
        url, port = url_of(listener), listener.getsockname()[1]

    if args.ray_address is None:
        start_local_ray()
    import ray
    from ray import serve as ray_serve

    from serve.ray.deployments import application

    if args.ray_address is not None:
        ray.init(address=args.ray_address)
    with contextlib.ExitStack() as started:
        started.callback(ray.shutdown)
        available = ray.cluster_resources().get("GPU", 0)
        gpus = args.gpus_per_replica
        if gpus is None:
            gpus = args.tensor_parallel_size if available else 0
        if args.ray_address is None and gpus * args.num_replicas > available:  # a cluster may grow to fit
            sys.exit(f"{args.num_replicas} replicas need {gpus * args.num_replicas:g} GPUs. There are {available:g}.")

        ray_serve.start(http_options={"host": args.host, "port": port})
        started.callback(ray_serve.delete, APPLICATION)  # this drains, and leaves a cluster's other applications alone
        app = application(args.model, options, settings, replicas=args.num_replicas, gpus_per_replica=gpus)
        try:
            ray_serve.run(app, name=APPLICATION)
        except RuntimeError as error:
            sys.exit(f"Cannot serve {args.model}: {error}")
        stop = threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stop.set())
        log.info("Serving %d replicas of %s at %s", args.num_replicas, settings.model_names[0], url)
        stop.wait()
        log.info("Shutting down: open requests have %g seconds to finish", settings.shutdown_timeout)
