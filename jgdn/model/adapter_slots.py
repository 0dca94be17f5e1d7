"""`AdapterSlots`: the room that an engine keeps for LoRA adapters, beside each matrix that they may change."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from jgdn.common.sizes import BLOCK, GROUP, round_up
from jgdn.model.parameter import COLUMNS, Parameter, Params
from jgdn.pallas.common.direct import DEPTH
from jgdn.pallas.weights import Adapted, Updates


def slot_columns(rank: int) -> int:
    """The kernels add `DEPTH` columns at once. A slot is half of those or a multiple, so that an adapter's bits are the
    same in any slot."""
    return DEPTH // 2 if rank <= DEPTH // 2 else round_up(rank, DEPTH)


def takes_adapters(parameter: Parameter) -> bool:
    """Those of a layer's mixer and MLP do. Qwen4's others are multiplied within larger ops."""
    return parameter.path[1] in ("attention", "delta", "mlp", "moe")


@dataclass(frozen=True)
class AdapterSlots:
    count: int = 0
    rank: int = 0  # the columns of each, as `slot_columns` gives them
    parameters: tuple[Parameter, ...] = ()

    @property
    def columns(self) -> list[range]:
        return [range(slot * self.rank, (slot + 1) * self.rank) for slot in range(self.count)]

    def added(self, params: Params, dtype: Any, mesh: Mesh, make: Callable[[Any], Any] = lambda like: like) -> Params:
        """The tree with these parameters `Adapted`. `make` makes each new array from an abstract one."""
        leaves, width = flatten_dict(params), round_up(self.count * self.rank, BLOCK)
        for parameter in self.parameters:
            *experts, _, inner = parameter.shape
            rows = tuple(parameter.modules(mesh.size).values())
            parts = (sum(rows),) if experts else rows  # PEFT gives an expert's gate and up one A
            a = *experts, len(parts) * width, inner // (mesh.size if parameter.split == COLUMNS else 1)
            b = *experts, round_up(sum(parts), GROUP), width
            own = Updates(jax.ShapeDtypeStruct(a, dtype), jax.ShapeDtypeStruct(b, dtype), parts)
            updates = jax.tree.map(make, parameter.on_mesh(Adapted(None, own), mesh).updates)
            leaves[parameter.path] = Adapted(leaves[parameter.path], updates)
        return unflatten_dict(leaves) if self.parameters else params
