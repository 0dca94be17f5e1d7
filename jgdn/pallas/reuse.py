"""Lowers a kernel once for each shape, however many programs call it.

JAX lowers every program from scratch, in Python, and a kernel takes a third of a second. The drafter's kernels are
mostly the model's own, so this nearly halves a cold start.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh

PLATFORM = "cuda"


@functools.cache
def lowered_once(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of trees of arrays, whose keywords are constants."""

    @functools.cache
    def exported(tree: Any, shapes: tuple[Any, ...], constants: tuple[Any, ...]) -> jax.export.Exported:
        arguments = jax.tree.unflatten(tree, [jax.ShapeDtypeStruct(*shape) for shape in shapes])
        unversioned = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]  # it never leaves this process
        one_share = jax.sharding.use_abstract_mesh(AbstractMesh((), ()))
        with one_share, jax._src.config.export_ignore_forward_compatibility(True):
            function = jax.jit(functools.partial(kernel, **dict(constants)))
            return jax.export.export(function, platforms=[PLATFORM], disabled_checks=unversioned)(*arguments)

    def call(*arguments: Any, **constants: Any) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        return exported(tree, shapes, tuple(constants.items())).call(*arguments)

    return call
