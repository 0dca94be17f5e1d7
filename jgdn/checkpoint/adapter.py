"""`jgdn.Adapter`: a LoRA adapter, with the names and the files of PEFT.

PEFT adapts a checkpoint's modules, each with an A and a B of its own. Several modules may be one fused parameter here,
and the base checkpoint's tensors say which rows each has.
"""

import json
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors.numpy import save_file

from jgdn.checkpoint import safetensors, settings
from jgdn.checkpoint.checkpoint import Checkpoint
from jgdn.checkpoint.errors import CheckpointError, first_few
from jgdn.checkpoint.opening import Name
from jgdn.checkpoint.save import open_base, write_json
from jgdn.checkpoint.settings import Fields, Positive, Size
from jgdn.checkpoint.staging import new_folder, require_space, staging_folder
from jgdn.checkpoint.tensor import FLOAT32, Tensor, is_finite, not_finite
from jgdn.model.architectures import parameters
from jgdn.model.parameter import Kind, Parameter, Params
from jgdn.pallas.weights import LowRank, typed

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_ROOT = "base_model.model."  # starts each tensor's name
# Settings under which an adapter is more than W + s B A on the base as it is published, with their harmless values.
_PLAIN_LORA: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
    "bias": ("none",),
    **dict.fromkeys(("use_dora", "use_qalora", "lora_bias", "fan_in_fan_out"), (False,)),
    **dict.fromkeys(("layer_replication", "alora_invocation_tokens", "trainable_token_indices"), (None,)),
    **dict.fromkeys(("use_bdlora", "arrow_config", "kasa_config", "monteclora_config"), (None,)),
}


class Factors(NamedTuple):
    a: Any  # f32[rank, in], or [E, rank, in] for experts
    b: Any  # f32[out, rank], or [E, out, rank]


@dataclass(frozen=True)
class Target:
    """A module that can be adapted, or the stack of all experts' matrices."""

    name: str  # as transformers has it, without the prefix of its class
    parameter: Parameter
    shape: tuple[int, ...]
    runs: tuple[tuple[int | None, int], ...]  # of the parameter's rows: the start in this module or None, and length
    scale: float = 1.0
    key: str = ""  # of its tensors in an adapter's file, before ".lora_A.weight"

    @property
    def is_experts(self) -> bool:
        return len(self.shape) == 3

    @property
    def is_router(self) -> bool:
        """PEFT reaches it, as it does the experts, as a parameter and not as a module."""
        return self.parameter.path[-1] == "router"

    def spread(self, b: jax.Array) -> jax.Array:
        """Its scaled B with a row for each of the parameter's, which is zeros where that is another module's."""
        runs = [jnp.zeros((n, b.shape[-1])) if at is None else b[..., at : at + n, :] for at, n in self.runs]
        return jnp.concatenate(runs, axis=-2) * self.scale


class Adapter(struct.PyTreeNode):
    """A pytree of float32 factors, which `jax.grad` and optax take as they take parameters."""

    factors: dict[str, Factors]  # by the target's name
    targets: tuple[Target, ...] = struct.field(pytree_node=False)
    config: str = struct.field(pytree_node=False)  # the text of adapter_config.json

    @classmethod
    def new(
        cls,
        base: Name,
        *,
        r: int = 16,
        lora_alpha: float = 32,
        target_modules: Iterable[str] | str = "all-linear",
        seed: int = 0,
    ) -> "Adapter":
        """An adapter for the checkpoint `base` that changes nothing yet.

        `target_modules` are ends of names, such as "q_proj". "all-linear" is every hidden matrix but the router
        and the routed experts, which are "experts.gate_up_proj" and "experts.down_proj".
        """
        given = Fields("Adapter.new", {"r": r, "lora_alpha": lora_alpha})
        scale = given.get("lora_alpha", Positive) / given.get("r", Size)
        checkpoint = open_base(base)
        chosen = chosen_targets(available := all_targets(checkpoint), target_modules)
        stacks = [target.name for target in chosen if target.is_experts]
        prefix = "model.language_model." if _has_text_config(checkpoint) else "model."

        def key(target: Target) -> str:
            """PEFT wraps the experts' module once for each of its matrices, and the first is innermost."""
            module, _, matrix = target.name.rpartition(".")
            is_inner = matrix != "down_proj" and f"{module}.down_proj" in stacks
            return _ROOT + prefix + (module + ".base_layer" * is_inner if target.is_experts else target.name)

        rng, factors = np.random.default_rng(seed), {}
        for target in chosen:
            *experts, rows, columns = target.shape
            a = rng.uniform(-1, 1, (*experts, r, columns)) / math.sqrt(columns)  # as PEFT starts it
            factors[target.name] = Factors(a.astype(FLOAT32), np.zeros((*experts, rows, r), FLOAT32))
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": os.fspath(base),
            "r": r,
            "lora_alpha": lora_alpha,
            "target_modules": _short_names([t.name for t in chosen if not t.is_experts], available),
            "target_parameters": _short_names(stacks, available) or None,
        }
        targets = tuple(replace(target, scale=scale, key=key(target)) for target in chosen)
        return cls(jax.device_put(factors), targets, json.dumps(config))

    @classmethod
    def load(cls, folder: Name, *, base: Name) -> "Adapter":
        """The adapter that PEFT or `save` wrote. One with any tensor that cannot be applied to `base` is refused."""
        return jax.device_put(cls.read(folder, open_base(base), os.fspath(base)))

    @classmethod
    def read(cls, folder: Name, checkpoint: Checkpoint, base: str) -> "Adapter":
        """As `load`, into the host's memory. `base` names the checkpoint in a refusal."""
        folder = Path(os.path.expanduser(folder))
        content = settings.read_json(folder / CONFIG)
        (config := Fields(folder / CONFIG, content)).require(_PLAIN_LORA)
        left, available = safetensors.read_header(folder / WEIGHTS), all_targets(checkpoint)
        targets, factors = [], {}
        for key in [name.removesuffix(".lora_A.weight") for name in left if name.endswith(".lora_A.weight")]:
            a, b = left[f"{key}.lora_A.weight"], left.get(f"{key}.lora_B.weight")
            if b is None:
                continue
            if (target := _target_of(key, a, b, available)) and target.name not in factors:
                rank, scale = _rank_and_scale(config, key, target)
                factors[target.name] = _read_factors(a, b, target, rank)
                targets.append(replace(target, scale=scale, key=key))
            elif ".visual." not in key or b.whole().any():  # training on text leaves a tower's B at zero
                continue
            del left[a.name], left[b.name]
        if left or not targets:
            names = first_few(name.removeprefix(_ROOT) for name in left) or "it has no tensors"
            raise CheckpointError(f"{folder} cannot be applied to {base}. Only its layers' matrices take LoRA: {names}")
        return cls(factors, tuple(targets), json.dumps(content))

    def apply(self, params: Params) -> Params:
        """`params` with this adapter, for `model.apply` and `jgdn.save`. The large matrices are not copied."""
        leaves = flatten_dict(params)
        by_parameter: dict[Parameter, list[Target]] = {}
        for target in self.targets:
            by_parameter.setdefault(target.parameter, []).append(target)
        for parameter, targets in by_parameter.items():
            if getattr(weight := leaves.get(parameter.path), "shape", None) != parameter.shape:
                raise ValueError(f"The parameters are not the adapter's base's: see {'.'.join(parameter.path)}")
            a = jnp.concatenate([self.factors[target.name].a for target in targets], axis=-2)
            b = jnp.concatenate([target.spread(self.factors[target.name].b) for target in targets], axis=-1)
            adapted = LowRank(weight if isinstance(weight, LowRank) else typed(weight), a, b)
            leaves[parameter.path] = adapted if parameter.kind is Kind.LINEAR else adapted.dense(FLOAT32)
        return unflatten_dict(leaves)

    def save(self, destination: Name) -> Path:
        """Writes a new folder as PEFT does, whole or not at all."""
        folder, tensors = new_folder(destination), {}
        for target in self.targets:
            a, b = jax.device_get(self.factors[target.name])
            if target.is_experts:
                a, b = a.reshape(-1, a.shape[-1]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)
            for name, values in ((f"{target.key}.lora_A.weight", a), (f"{target.key}.lora_B.weight", b)):
                tensors[name] = np.ascontiguousarray(values)
                if not is_finite(tensors[name]):
                    raise not_finite(name)
        require_space(folder, sum(values.nbytes for values in tensors.values()))
        with staging_folder(folder) as (staging, _):
            write_json(staging / CONFIG, json.loads(self.config))
            save_file(tensors, staging / WEIGHTS, metadata={"format": "pt"})
            shutil.copymode(staging / CONFIG, staging / WEIGHTS)
        return folder


def _has_text_config(base: Checkpoint) -> bool:
    assert base.folder
    return "text_config" in settings.scopes(base.folder)[0].values


def all_targets(base: Checkpoint) -> dict[str, Target]:
    """All that can be adapted: the matrices between the embedding and the output head."""

    def modules(parameter: Parameter) -> Iterator[Target]:
        if len(parameter.shape) == 3:  # transformers stacks the experts, however they are stored
            name = parameter.prefix + (parameter.fused_name or parameter.sections[0].name)
            yield Target(name, parameter, parameter.shape, ((0, parameter.shape[1]),))
            return
        ranges = base.matrices[parameter.path].ranges if base.matrices else ()
        if parameter.fused_name and ranges and f".{parameter.fused_name}." in ranges[0].tensor.name:
            runs = tuple((start, rows) for _, start, rows in ranges)
            yield Target(parameter.prefix + parameter.fused_name, parameter, parameter.shape, runs)
            return
        modules = parameter.modules()
        for name, rows in modules.items():
            own = tuple((0 if other == name else None, count) for other, count in modules.items())
            yield Target(parameter.prefix + name, parameter, (rows, parameter.shape[1]), own)

    matrices = [p for p in parameters(base.config) if p.kind in (Kind.LINEAR, Kind.MATRIX)]
    return {target.name: target for p in matrices if not p.in_mtp for target in modules(p)}


def chosen_targets(available: Mapping[str, Target], wanted: Iterable[str] | str) -> list[Target]:
    """A name such as "down_proj" leaves the routed experts out, as in PEFT."""
    chosen: set[str] = set()
    modules = {name: target for name, target in available.items() if not target.is_router}
    for end in [wanted] if isinstance(wanted, str) else wanted:
        of_its_kind = (name for name, target in modules.items() if target.is_experts == ("experts." in end))
        if not (found := {name for name in of_its_kind if end == "all-linear" or f".{name}".endswith(f".{end}")}):
            names = sorted(set(map(_in_any_layer, modules)))
            raise ValueError(f"target_modules has {end!r}, which this model lacks. It has {', '.join(names)}")
        chosen |= found
    if not chosen:
        raise ValueError("target_modules is empty")
    return [target for name, target in available.items() if name in chosen]


def _in_any_layer(name: str) -> str:
    return re.sub(r"^layers\.\d+\.", "", name)


def _short_names(names: list[str], available: Iterable[str]) -> list[str]:
    """Ends of names that pick out exactly these: without the layer's number, where all layers have it."""
    ends = set(map(_in_any_layer, names))
    picked = {name for name in available if _in_any_layer(name) in ends}
    return sorted(ends) if picked == set(names) else names


def _target_of(key: str, a: Tensor, b: Tensor, available: Mapping[str, Target]) -> Target | None:
    """Both of the experts' matrices are stored under their module's name, so their shapes tell them apart."""
    name = safetensors.short_name(key.removeprefix(_ROOT)).removesuffix(".base_layer")
    stacks = (available.get(f"{name}.{matrix}") for matrix in ("gate_up_proj", "down_proj"))
    fitting = (t for t in stacks if t and t.is_experts and t.shape[1:] == (*b.shape[:1], *a.shape[1:]))
    return available.get(name) or next(fitting, None)


def _rank_and_scale(config: Fields, key: str, target: Target) -> tuple[int, float]:
    module = key.removeprefix(_ROOT)
    name = module.removesuffix(safetensors.short_name(module)) + target.name + ".weight" * target.is_router

    def setting(field: str, patterns: str, kind: Any) -> Any:
        """The first pattern that matches a whole dotted end of the name overrides the field."""
        try:
            overrides = config.get(patterns, dict[str, kind], {}).items()
            found = [value for pattern, value in overrides if re.match(rf"(.*\.)?({pattern})$", name)]
        except re.error as error:
            raise config.refuse(patterns, f"it has a key that is no regular expression: {error}") from None
        return found[0] if found else config.get(field, kind, 8)

    rank, alpha = setting("r", "rank_pattern", Size), setting("lora_alpha", "alpha_pattern", float)
    return rank, alpha / (math.sqrt(rank) if config.get("use_rslora", bool, False) else rank)


def _read_factors(a: Tensor, b: Tensor, target: Target, rank: int) -> Factors:
    *experts, rows, columns = target.shape
    stacked = rank * math.prod(experts)
    for tensor, shape in ((a, (stacked, columns)), (b, (rows, stacked))):
        if tensor.shape != shape:
            raise CheckpointError(
                f"{tensor.name} in {tensor.file} is {list(tensor.shape)}, where the base and a rank of {rank} imply "
                f"{list(shape)}. Was the adapter made for another model?"
            )
    first, second = (tensor.whole().astype(FLOAT32) for tensor in (a, b))
    if not experts:
        return Factors(first, second)
    return Factors(first.reshape(*experts, rank, columns), second.reshape(rows, rank, *experts).transpose(2, 0, 1))
