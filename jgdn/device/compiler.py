"""Compiles programs side by side, and keeps them on disk.

JAX's persistent cache is keyed by the lowered program, and lowering the kernels takes most of a warm start. So on a
GPU each executable is also filed under what it was made from: this package's source, the versions and the shapes.
"""

import hashlib
import logging
import os
import pickle
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.sharding import Mesh

log = logging.getLogger("jgdn")

GPU_OPTIONS: dict[str, Any] = {
    # cuBLAS is as fast at these shapes, and tuning Triton's products takes minutes.
    "xla_gpu_enable_triton_gemm": False,
    # What is left to XLA is small. Timing its variants would slow the start and take memory while the weights load.
    "xla_gpu_autotune_level": 0,
    # Capture the whole step as one CUDA graph, however few kernels stand between two library calls.
    "xla_gpu_graph_min_graph_size": 1,
    # Merged products concatenate their operands, and XLA has miscompiled that for grouped heads.
    "xla_gpu_dot_merger_threshold_mb": 0,
}
_tracing = threading.Lock()  # tracing holds the GIL anyway; in turn, the first programs reach the compiler sooner


def cache_folder() -> Path | None:
    """Turns JAX's persistent cache on, unless the user has turned it off or chosen a folder."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return None
    if not jax.config.values["jax_compilation_cache_dir"]:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jgdn"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    folder = jax.config.values["jax_compilation_cache_dir"]
    return None if "://" in folder else Path(folder)


@cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class Compiler:
    def __init__(self, mesh: Mesh, *, exact: bool, store: Path | None) -> None:
        """`exact` keeps float32 products from being rounded to TensorFloat-32."""
        self._devices = list(mesh.devices.flat)
        self._exact, self._store = exact, store
        self._options = GPU_OPTIONS if self._devices[0].platform == "gpu" else {}
        self.name = f"jgdn-{id(self):x}"  # starts the name of each thread that works for its engine
        self._started: list[Future[Any]] = []
        self._threads = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix=self.name)

    def start(self, identity: str, function: Callable[..., Any], *arguments: Any, **jit_options: Any) -> Future[Any]:
        """`identity` must say all about `function` that the package's source and the arguments' shapes do not."""
        self._started.append(self._threads.submit(self._compile, identity, function, arguments, jit_options))
        return self._started[-1]

    @property
    def busy(self) -> bool:
        return not all(future.done() for future in self._started)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _compile(self, identity: str, function: Callable[..., Any], arguments: Any, jit_options: dict[str, Any]) -> Any:
        file = self._file(identity, arguments)
        if file and file.exists():
            try:
                payload, inputs, outputs = pickle.loads(file.read_bytes())
                return serialize_executable.deserialize_and_load(
                    payload, inputs, outputs, execution_devices=self._devices
                )
            except Exception as error:
                log.warning("Compiling again, since %s cannot be loaded: %s", file, error)
        with _tracing, jax.default_matmul_precision("highest" if self._exact else None):
            lowered = jax.jit(function, **jit_options).lower(*arguments)
        compiled = lowered.compile(self._options or None)
        if file:
            try:
                file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as partial:
                    pickle.dump(serialize_executable.serialize(compiled), partial)
                os.replace(partial.name, file)
            except Exception as error:
                log.warning("The next start will be slower, since %s cannot be written: %s", file, error)
        return compiled

    def _file(self, identity: str, arguments: Any) -> Path | None:
        if self._store is None:
            return None
        device = self._devices[0]
        made_from = (
            (_source_digest(), identity, jax.tree.map(lambda x: (x.shape, str(x.dtype)), arguments), self._exact),
            (jax.__version__, device.client.platform_version, device.device_kind, len(self._devices)),
            (os.environ.get("XLA_FLAGS"), self._options),
        )
        return self._store / hashlib.sha256(repr(made_from).encode()).hexdigest()
