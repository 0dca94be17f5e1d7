"""The kernels that multiply nothing. They are Hopper's, less FP8, which no portable product takes."""

from typing import Any

import jax

from jgdn.pallas.activation import Activation
from jgdn.pallas.hopper import conv_open as hopper_open
from jgdn.pallas.hopper import conv_prefill as hopper_conv
from jgdn.pallas.hopper import kv_write as hopper_kv
from jgdn.pallas.hopper import norm
from jgdn.pallas.pages import Pages


def add_norm(*arguments: Any, eps: float, **_: bool) -> tuple[Activation, jax.Array]:
    return norm.add_norm(*arguments, eps=eps, fp8=False)


def gated_norm(*arguments: Any, eps: float) -> Activation:
    return norm.gated_norm(*arguments, eps=eps)


def gated_heads(*arguments: Any, eps: float, fp8: bool) -> Activation:
    return norm.gated_heads(*arguments, eps=eps, fp8=False)


def gated_output(*arguments: Any, head_dim: int, fp8: bool) -> Activation:
    return norm.gated_output(*arguments, head_dim=head_dim, fp8=False)


def conv_prefill(*arguments: Any) -> Any:
    return hopper_conv.conv_prefill(*arguments)


def conv_open(*arguments: Any) -> Any:
    return hopper_open.conv_open(*arguments)


def kv_write(*arguments: Any, eps: float) -> tuple[jax.Array, Pages]:
    return hopper_kv.kv_write(*arguments, eps=eps, bulk_copies=False)
