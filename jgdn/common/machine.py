"""How much memory this process can really have, beside other processes and inside a container."""

import contextlib
import ctypes
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By the controllers that /proc/self/cgroup names, for versions 2 and 1: the limit's file, and the count of memory in
# use. The page cache is left out, since the kernel gives it up on demand.
_CGROUP_NAMES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def available_host_memory() -> int:
    """Bytes: the least that the host and any cgroup around this process have left."""
    return min([psutil.virtual_memory().available, *_left_in_cgroups()])


def _left_in_cgroups() -> Iterator[int]:
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, own = line.split(":", 2)
        for group in (Path(own), *Path(own).parents):
            with contextlib.suppress(KeyError, OSError, ValueError):  # another controller, not mounted, or no limit
                (limit, used), folder = _CGROUP_NAMES[controllers], CGROUPS / controllers / group.relative_to("/")
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int((folder / limit).read_text()) - int(counts[used])


def gpu_memory(ordinal: int) -> tuple[int, int] | None:
    """A GPU's free and total bytes, if there is one. JAX cannot say before it has taken its part, so this asks the CUDA
    driver, which numbers the devices as JAX does."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, context, free, total = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    if cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), ordinal):
        return None
    if cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        return None
    cuda.cuCtxPushCurrent_v2(context)
    failed = cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    cuda.cuCtxPopCurrent_v2(ctypes.byref(context))
    cuda.cuDevicePrimaryCtxRelease_v2(device)
    return None if failed else (free.value, total.value)
