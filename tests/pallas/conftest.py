"""Runs a kernel compiled on a GPU, and anywhere else interpreted, with race detection."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.pallas.cards import lowering
from jgdn.pallas.common.mosaic import plgpu
from jgdn.pallas.delta_state import DeltaState, DeltaWeights, pending_capacity


def _teach_interpreter() -> list[Any]:
    """Patches for what jax's interpreter lacks."""
    from jax._src.pallas.mosaic_gpu import primitives
    from jax._src.pallas.mosaic_gpu.interpret import race_detection_state, shared_memory

    detector = race_detection_state.GPURaceDetectionState
    registers = shared_memory.get_memory_space_idx(plgpu.MemorySpace.REGS)

    def unless_exempt(check):
        """The keys of registers repeat from one thread block to the next. An atomic update is no race."""

        def checked(self, thread, clock, key, access, source_info=None):
            is_atomic = source_info is not None and str(source_info.name_stack).endswith("atomic")
            if key.memory_space_id != registers and not is_atomic:
                check(self, thread, clock, key, access, source_info)

        return checked

    bulk_copy = plgpu.copy_gmem_to_smem

    def copy(source, target, barrier=None, **options):
        """Without a barrier it is cp.async, which arrives at once here. `test_pipeline.py` has late ones."""
        if barrier is not None:
            return bulk_copy(source, target, barrier, **options)
        target[...] = source[...]

    stand_ins = {
        "copy_gmem_to_smem": copy,
        "wait_gmem_to_smem": lambda _: None,
        "griddepcontrol_wait": lambda: None,  # here one launch ends before the next starts
        "griddepcontrol_launch_dependents": lambda: None,
        "mma": lambda acc, a, b: acc + a.astype(jnp.float32) @ b.astype(jnp.float32),
        # Inline code cannot be interpreted, so it carries a `meaning`: the same thing in plain Pallas.
        "inline_mgpu": lambda **_: lambda function: function.meaning,
    }
    assert all(hasattr(primitives, name) for name in stand_ins)
    return [
        *(mock.patch.object(detector, n, unless_exempt(getattr(detector, n))) for n in ("check_read", "check_write")),
        # To the interpreter an accumulator is an ordinary buffer.
        mock.patch.object(primitives, "wgmma_accumulator_store", lambda acc, value: jax.ref.set(acc, ..., value)),
        mock.patch.multiple("jax.experimental.pallas.mosaic_gpu", **stand_ins),
    ]


@pytest.fixture
def rewritten(monkeypatch):
    """Tiles that overlap write some results twice, in no order. That is no race if, and only if, the bits are the same.

    Gives how many results each such interpreted copy wrote again. Every other copy is checked as usual.
    """
    from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import AsyncCopySmemToGmemTask

    counts, check_for_races = [], AsyncCopySmemToGmemTask.post_read

    def before_the_write(copy, thread, memory):
        new, old = (
            memory.get_buffer_content(key, access, None, logging_info=copy.logging_info)[0]
            for key, access in [(copy.src_allocation_key, copy.src_access), (copy.dst_allocation_key, copy.dst_access)]
        )
        written = ~np.isnan(old)  # a result starts as NaN
        if written.any() and new[written].tobytes() == old[written].tobytes():
            counts.append(int(written.sum()))
            copy.clock.inc(thread)
            copy.write_clock = copy.clock.copy()
        else:
            check_for_races(copy, thread, memory)

    monkeypatch.setattr(AsyncCopySmemToGmemTask, "post_read", before_the_write)
    return counts


def portable(kernel: Callable[..., Any], processors: int = 4, **constants: Any) -> Callable[..., Any]:
    """For the functions below, which then lower it as an engine would."""
    marked = partial(kernel, **constants)
    marked.processors = processors
    return marked


def _target(function: Callable[..., Any]) -> Any:
    return lowering(getattr(function, "processors", None))


def lower_for_cuda(function: Callable[..., Any], *args: Any) -> str:
    """Lowers `function` for a GPU, which needs none, and checks that it holds a kernel. Shapes will do as arguments."""
    with _target(function):
        text = jax.jit(lambda *args: function(*args)).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text, "no kernel was called"
    return text


def kernel_runner(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which must call a kernel, compiled once for many calls. It returns NumPy arrays."""
    jitted, lowered = jax.jit(lambda *args: function(*args)), {}

    def compiled(*args: Any) -> Any:
        with _target(function):
            assert "mosaic_gpu" in jitted.lower(*args).as_text(), "no kernel was called"
            return jax.tree.map(np.asarray, jitted(*args))

    def interpreted(*args: Any) -> Any:
        from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

        if (shapes := repr(jax.eval_shape(lambda: args))) not in lowered:
            lowered[shapes] = lower_for_cuda(function, *args)  # the interpreter takes much that the compiler refuses
        races, start = [], gpu_callbacks.GPURaceDetectionState
        gpu_callbacks.reset_gpu_interpret_mode_state()
        # Each launch starts a new detector. Keep them all.
        keep = mock.patch.object(
            gpu_callbacks, "GPURaceDetectionState", lambda *a, **k: races.append(start(*a, **k)) or races[-1]
        )
        with ExitStack() as patches, plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
            for patch in (keep, _target(function), *_teach_interpreter()):
                patches.enter_context(patch)
            out = jax.tree.map(np.asarray, jitted(*args))
            jax.effects_barrier()
        assert races, "no kernel was called"
        assert not any(launch.races_found for launch in races), "the kernel has a race"
        return out

    return compiled if jax.default_backend() == "gpu" else interpreted


def run_kernel(function: Callable[..., Any], *args: Any) -> Any:
    return kernel_runner(function)(*args)


def relative_error(got: Any, want: Any) -> float:
    """In the L2 norm. NaN if either holds one, which fails any `<`."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    return float(np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-30))


needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="the kernels need jax 0.12.1")

SECOND = np.ones(1, np.int32)  # tests use the second layer of a pool, and leave NaN in the first


def unmet(op, *arguments, **constants):
    """Why the op's first kernel does not serve this call."""
    return " and ".join(op.candidates[0].unmet(*arguments, **constants))


def start_up_error(op, *arguments, run=run_kernel, kernel=None, **constants):
    """The check that an engine makes of the op's first kernel, for a call of these shapes."""
    abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
    check = partial(op.error, kernel or op.candidates[0].run, *abstract, **constants)
    check.processors = getattr(kernel, "processors", None)
    return run(check)


def delta_shapes(key_heads, heads, width, tokens, dtype=jnp.bfloat16, head=128):
    """Abstract (qkvz, ba, weights, state)."""
    array, channels, capacity = jax.ShapeDtypeStruct, (2 * key_heads + heads) * head, pending_capacity(width)
    weights = DeltaWeights(*(array(shape, jnp.float32) for shape in ((4, channels), (heads,), (heads,), (head,))))
    state = DeltaState(
        array((2, 9, 3 + width, channels), dtype),
        array((2, 9, heads, head, head), jnp.float32),
        array((2, 9, heads, capacity, 2 * head), dtype),
        array((2, 9, heads, capacity), jnp.float32),
        array((1,), jnp.int32),
    )
    return array((tokens, channels + heads * head), dtype), array((tokens, 2 * heads), dtype), weights, state


# The parent of each draft: a long path, branches at several depths, and a late child of the root.
TREE = [0, 1, 0, 2, 4, 1, 3, 5, 8, 7, 2, 9, 12, 10, 0, 13, 6, 16, 18, 15, 19, 21, 17, 22, 24, 20, 11, 26, 27]


def paths_of(parents):
    """The nodes from the root to each node."""
    paths = [[0]]
    for node, parent in enumerate(parents, 1):
        paths.append([*paths[parent], node])
    return paths


def as_second(x):
    return np.stack([np.full_like(x, np.nan), x])
