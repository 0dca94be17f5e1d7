"""The calls into Ray that its actors make: routing to replicas, and a replica's own name and ports."""

import asyncio
import ipaddress
from collections.abc import AsyncGenerator
from typing import Any

import ray
from ray import serve as ray_serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from jgdn.errors import EngineError

_PROBE_SECONDS = 10.0


class Router:
    def __init__(self, replicas: DeploymentHandle) -> None:
        self._replicas = replicas

    async def stream(self, session: str, method: str, *arguments: Any) -> AsyncGenerator[Any]:
        """Streams a method's results from this session's replica. Closing the generator cancels the call."""
        call: Any = self._replicas.options(method_name=method, stream=True, session_id=session).remote(*arguments)
        try:
            async for item in call:
                yield item
        except (RayError, RayServeException) as error:
            message = f"The replica that served this request was lost ({type(error).__name__}). Send it again."
            raise EngineError(message) from error
        finally:
            call.cancel()

    async def ask_all(self, method: str) -> list[Any]:
        """Calls a method on every replica, for its answer or exception. These calls do not wait behind requests."""
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                return await self._replicas.broadcast(method).results_async(return_exceptions=True)
        except (TimeoutError, RayError, RayServeException):
            return []


def replica_name() -> str:
    return ray_serve.get_replica_context().replica_id.unique_id


def stay_on_loopback() -> None:
    """Binds this actor's gRPC port to loopback if Ray itself is. Serve would open it on every interface."""
    if not ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
        return
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))
