"""Compiled programs on disk.

JAX's persistent cache is keyed by the lowered program, and lowering takes most of a start. So each executable is filed
under what it was made from instead.

Loading one runs code, so nothing is loaded that another user could have written.
"""

import contextlib
import hashlib
import importlib.metadata
import logging
import os
import pickle
import platform
import re
import stat
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

log = logging.getLogger("jgdn")

MAX_BYTES = 4 << 30
_PACKAGES = re.compile(r"jax|flax|numpy|ml.dtypes|nvidia", re.IGNORECASE)  # and jaxlib, its plugins, CUDA's libraries
_TRACED = ("common/**/*.py", "device/**/*.py", "model/**/*.py", "pallas/**/*.py", "jax_internals.py")
_SETTINGS = ("XLA_FLAGS", "MOSAIC_GPU_", "NVIDIA_TF32_OVERRIDE")
_DIGEST = hashlib.sha256().digest_size


def default_folder(device: Any) -> Path | None:
    """JAX's own cache folder if the user has chosen one, and none if they have turned that cache off."""
    chosen = jax.config.values["jax_compilation_cache_dir"]
    if not jax.config.values["jax_enable_compilation_cache"]:
        return None
    if not chosen:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jgdn", "programs")
    # On a CPU, an executable that came from JAX's cache cannot be stored again.
    return None if "://" in chosen or device.platform == "cpu" else Path(chosen, "programs")


@cache
def _installation() -> str:
    """The source that programs are traced from, the libraries that compile it, and the processor that runs it."""
    files = [file for pattern in _TRACED for file in sorted(Path(__file__).parents[1].glob(pattern))]
    source = b"".join(file.read_bytes() for file in files)
    names = {
        (found.name, found.version) for found in importlib.metadata.distributions() if _PACKAGES.match(found.name or "")
    }
    return repr((hashlib.sha256(source).hexdigest(), sorted(names), platform.python_version(), platform.machine()))


def _processor(device: Any) -> str:
    """For a CPU, the instructions that it has: XLA compiles for those."""
    if device.platform != "cpu":
        return repr((device.device_kind, getattr(device, "core_count", None), device.client.platform_version))
    with contextlib.suppress(OSError):
        return repr(re.findall(r"^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[:1])
    return platform.processor()


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user, or root, can write to a file or folder."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _digest(file: Path, content: bytes) -> bytes:
    """It covers the name, so that one program cannot be renamed to pass for another."""
    return hashlib.sha256(file.name.encode() + content).digest()


def open_store(devices: list[Any]) -> "Store | None":
    """The store in the default folder, unless there is none or others can write to it."""
    if not (folder := default_folder(devices[0])):
        return None
    with contextlib.suppress(OSError):  # it is made, for this user alone, by the first program that is saved
        if not _is_private(folder.stat()):
            log.warning("Not using the compiled programs in %s: another user owns it or can write to it.", folder)
            return None
    return Store(folder, devices)


class Store:
    """The least recently used entries go when the folder outgrows `max_bytes`. Processes may share it."""

    def __init__(self, folder: Path, devices: list[Any], max_bytes: int = MAX_BYTES) -> None:
        self._folder, self._devices, self._max_bytes = folder, devices, max_bytes
        settings = sorted((name, value) for name, value in os.environ.items() if name.startswith(_SETTINGS))
        tracing = sorted((name, str(value)) for name, value in jax.config.values.items())
        self._made_with = repr((_installation(), _processor(devices[0]), [d.id for d in devices], settings, tracing))

    def load(self, identity: str) -> tuple[Any, Any] | None:
        """The executable, and the notes that were saved with it."""
        file = self._file(identity)
        try:
            with file.open("rb") as opened:  # the folder may have been swapped since it was checked
                if not _is_private(os.fstat(opened.fileno())):
                    raise PermissionError("another user owns it or can write to it")
                content = opened.read()
            if _digest(file, content[_DIGEST:]) != content[:_DIGEST]:
                raise ValueError("it is damaged")
            (code, takes, gives), notes = pickle.loads(content[_DIGEST:])
            compiled = serialize_executable.deserialize_and_load(code, takes, gives, execution_devices=self._devices)
        except FileNotFoundError:
            return None
        except Exception as error:
            log.warning("Compiling again, since %s cannot be loaded: %s", file, error)
            return None
        with contextlib.suppress(OSError):  # the folder may be read-only
            os.utime(file)
        return compiled, notes

    def save(self, identity: str, compiled: Any, notes: Any) -> None:
        file = self._file(identity)
        try:
            content = pickle.dumps((serialize_executable.serialize(compiled), notes))
            self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            with contextlib.suppress(FileNotFoundError), tempfile.NamedTemporaryFile(dir=self._folder) as partial:
                partial.write(_digest(file, content) + content)
                partial.flush()
                os.replace(partial.name, file)  # which leaves the temporary file nothing to delete
            self._prune()
        except Exception as error:
            log.warning("The next start will be slower, since %s cannot be written: %s", file, error)

    def _file(self, identity: str) -> Path:
        return self._folder / hashlib.sha256((self._made_with + identity).encode()).hexdigest()

    def _prune(self) -> None:
        entries = []
        for file in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another writer was quicker
                if re.fullmatch(r"[0-9a-f]{64}|tmp\w{8}", file.name):
                    entries.append((file.stat().st_mtime, file.stat().st_size, file))
        kept = 0
        for _, size, file in sorted(entries, reverse=True):
            if (kept := kept + size) > self._max_bytes:
                file.unlink(missing_ok=True)
