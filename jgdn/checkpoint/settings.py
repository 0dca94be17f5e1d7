"""A checkpoint's config.json and generation_config.json, in every form that has been published."""

import json
import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from jgdn.checkpoint.errors import CheckpointError, reading
from jgdn.common.sizes import BLOCK
from jgdn.model.config import ATTENTION, DELTA, Indexer, ModelConfig, NGrams, Rope, Yarn, interleave_layers

Json = dict[str, Any]
Size = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
Flag = bool | Literal[0, 1]
_Several = Annotated[int, msgspec.Meta(gt=1)]
_Token = Annotated[int, msgspec.Meta(ge=0)]

# Each `model_type`, with its `ModelConfig.architecture`.
_MODEL_TYPES = dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"), "qwen3_5")
_MODEL_TYPES |= {f"qwen4{kind}{form}": "qwen4" for kind in ("", "_moe", "_exp") for form in ("", "_text")}
# For each architecture: the names that a config may give its kinds of layer, and the output gates that it may have.
_LAYER_TYPES = {"qwen3_5": {DELTA: DELTA, ATTENTION: ATTENTION}}
_LAYER_TYPES["qwen4"] = _LAYER_TYPES["qwen3_5"] | {"indexed_attention": ATTENTION}
_GATES = {"qwen3_5": ("silu", "swish"), "qwen4": ("silu", "swish", "sigmoid")}
_MTP_FIELDS = "mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers"
_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
)
_EXPERT_SIZES = ("num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size")
GENERATION = "generation_config.json"
SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")

# Fields that would change the arithmetic, with the values that the model implements.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "attn_output_gate": (True,),
    "use_sliding_window": (False,),
    "linear_conv_kernel_dim": (4,),
    "norm_topk_prob": (True,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
    "mtp_use_dedicated_embeddings": (False,),
}


def read_json(file: Path) -> Json:
    with reading(file) as stream:
        content = stream.read()  # json finds the encoding, and skips a byte order mark
    try:
        value = json.loads(content)
    except ValueError as error:
        raise CheckpointError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{file} must hold a JSON object")
    return value


class Fields:
    """A JSON object in which null means absent, and whose errors name the file and the field."""

    def __init__(self, file: Path | str, *layers: Mapping[str, Any]):
        self.file = file
        self.values = {name: value for layer in layers for name, value in layer.items() if value is not None}

    def refuse(self, name: str, expected: str) -> CheckpointError:
        found = json.dumps(self.values[name])[:200] if name in self.values else "missing"
        return CheckpointError(f"{self.file}: {name} is {found}; {expected}")

    def get(self, name: str, kind: Any, default: Any = None, *, strict: bool = True) -> Any:
        """The field as the type `kind`. It is required unless `default` is of that type. 20.0 counts as 20."""
        value = self.values.get(name, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        try:
            return msgspec.convert(value, kind, strict=strict)
        except msgspec.ValidationError as error:
            raise self.refuse(name, str(error) if name in self.values else "it is required") from None

    def section(self, name: str) -> Json:
        return self.get(name, dict, {})

    def require(self, allowed: dict[str, tuple[Any, ...]]) -> None:
        """Refuses a field that is present and has none of its allowed values."""
        for name, values in allowed.items():
            if self.values.get(name, values[0]) not in values:
                raise self.refuse(name, f"jgdn supports only {' or '.join(map(json.dumps, values))}")


def scopes(folder: Path, overrides: Mapping[str, Any] | None = None) -> tuple[Fields, Fields]:
    """The top level of config.json, and its text_config with the top level as defaults. Overrides apply to both."""
    file = folder / "config.json"
    if not file.exists():
        if (folder / "adapter_config.json").exists():
            raise CheckpointError(f"{folder} holds an adapter, not a model. Merge it into its base model first.")
        if any(folder.glob("*.gguf")):
            raise CheckpointError(f"{folder} holds GGUF files, which jgdn does not read. Use the safetensors release.")
        raise CheckpointError(f"{folder} has no config.json")
    top = Fields(file, read_json(file))
    text = top.section("text_config")
    if overrides:
        asked = Fields("hf_overrides", overrides)
        changes = _overridden({**overrides, "text_config": None}, asked.section("text_config"))
        top, text = Fields(f"{file} with hf_overrides", _overridden(top.values, changes)), _overridden(text, changes)
    return top, Fields(top.file, top.values, text)


def _overridden(values: Json, changes: Mapping[str, Any]) -> Json:
    """`values` with `changes` applied. Nested objects are merged."""
    merged = dict(values)
    for name, change in changes.items():
        both = isinstance(change, Mapping) and isinstance(values.get(name), dict)
        merged[name] = _overridden(values[name], change) if both else change
    return merged


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelConfig:
    """`mtp` and `tie_word_embeddings` are what the config says. `open_checkpoint` corrects them by the tensors."""
    top, text = scopes(folder, overrides)
    model_type = text.get("model_type", str)
    if model_type not in _MODEL_TYPES:
        raise text.refuse("model_type", f"jgdn runs only these architectures: {', '.join(_MODEL_TYPES)}")
    architecture = _MODEL_TYPES[model_type]
    text.require(_FIXED | {"output_gate_type": _GATES[architecture]})

    has_experts = "moe" in model_type or bool(text.values.get("num_experts"))
    sizes: Json = {
        name: text.get(name, Size) for name in _SIZES + (_EXPERT_SIZES if has_experts else ("intermediate_size",))
    }
    for many, few in (
        ("num_attention_heads", "num_key_value_heads"),
        ("linear_num_value_heads", "linear_num_key_heads"),
    ):
        if sizes[many] % sizes[few]:
            raise text.refuse(many, f"it must be a multiple of {few}, {sizes[few]}")
    if has_experts and sizes["num_experts_per_tok"] > sizes["num_experts"]:
        raise text.refuse("num_experts_per_tok", f"there are only {sizes['num_experts']} experts")

    context = text.get("max_position_embeddings", Size, 32_768)
    rope = _read_rope(top, text, context)
    if rope.yarn:  # the model cards switch YaRN on and leave max_position_embeddings as it was
        context = max(context, int(rope.yarn.factor * rope.yarn.original_max_position_embeddings))
    config = ModelConfig(
        **sizes,
        architecture=architecture,
        layer_types=_read_layer_types(text, _LAYER_TYPES[architecture]),
        head_dim=text.get("head_dim", Size, 256),
        output_gate_type="sigmoid" if text.values.get("output_gate_type") == "sigmoid" else "silu",
        rms_norm_eps=text.get("rms_norm_eps", Positive, 1e-6),
        max_position_embeddings=context,
        tie_word_embeddings=any(scope.get("tie_word_embeddings", Flag, False) for scope in (top, text)),
        mtp=any(s.values.get(n) for s in (top, text) for n in _MTP_FIELDS),
        rope=rope,
    )
    if config.rotary_dim % 2 or not 0 < config.rotary_dim <= config.head_dim:
        raise CheckpointError(
            f"{text.file}: partial_rotary_factor {rope.partial_rotary_factor} must select an even part "
            f"of a head of {config.head_dim}"
        )
    return _with_qwen4_fields(config, text) if architecture == "qwen4" else config


def _with_qwen4_fields(config: ModelConfig, text: Fields) -> ModelConfig:
    text.require({"indexer_kv_heads": (1,), "indexer_compress_ratio": (2, 4, 8, 16, 32, 64)})
    indexer = Indexer(
        text.get("indexer_n_heads", Size),
        text.get("indexer_head_dim", Size),
        text.get("indexer_budget", Size, Indexer.budget),
        text.get("indexer_compress_ratio", Size, Indexer.group_size),
    )
    if indexer.budget % indexer.group_size:
        raise text.refuse("indexer_budget", f"it must be a multiple of indexer_compress_ratio, {indexer.group_size}")
    if indexer.head_dim < config.rotary_dim:
        raise text.refuse("indexer_head_dim", f"it must hold the {config.rotary_dim} channels that are rotated")
    streams = {"hc_count": text.get("hc_count", _Several, 4), "hc_lowrank": text.get("hc_lowrank", Size, 320)}
    return replace(config, **streams, indexer=indexer, ngrams=_read_ngrams(config, text))


def _read_ngrams(config: ModelConfig, text: Fields) -> NGrams | None:
    """Its hashes have the right lengths, and suit random weights. `open_checkpoint` reads the real ones."""
    layers = sorted(set(text.get("ple_layer_ids", list[Size], [])))
    if not layers:
        return None
    if layers[-1] > config.num_hidden_layers:
        raise text.refuse("ple_layer_ids", f"the layers count from 1 to {config.num_hidden_layers}")
    size, embed_dim = text.get("ngram_size", _Several, 3), text.get("ple_embed_dim", Size, config.hidden_size)
    if embed_dim % (heads := (size - 1) * text.get("heads_per_ngram", Size, 8)):
        raise text.refuse("ple_embed_dim", f"it must be a multiple of the {heads} n-gram heads")
    ends = text.get("eos_token_id", _Token | Annotated[list[_Token], msgspec.Meta(min_length=1)])
    ngrams = NGrams.of(
        [layer - 1 for layer in layers],
        text.get("ngram_vocab_size_base", Annotated[int, msgspec.Meta(gt=0, le=2**30)], 20_000_000),
        *(heads, embed_dim, size),
        end_token=ends[0] if isinstance(ends, list) else ends,
        conv_kernel_size=text.get("ple_conv_kernel_size", _Several, 4),
    )
    if ngrams.conv_history > BLOCK:
        raise text.refuse("ple_conv_kernel_size", f"its convolution may reach back at most {BLOCK} tokens")
    return ngrams


def _read_layer_types(text: Fields, kinds: dict[str, str]) -> tuple[str, ...]:
    count = text.get("num_hidden_layers", Size)
    interleaved = interleave_layers(count, text.get("full_attention_interval", Size, 4))
    types = text.get("layer_types", tuple[str, ...], interleaved)
    if len(types) != count or not kinds.keys() >= set(types):
        raise text.refuse("layer_types", f"it must list num_hidden_layers ({count}) of {', '.join(kinds)}")
    return tuple(kinds[name] for name in types)


def _read_rope(top: Fields, text: Fields, context: int) -> Rope:
    # Older configs have rope_theta beside the other fields, and a rope_scaling whose kind is called "type". Users also
    # add that section by hand, at either level, to a config that has rope_parameters already.
    sections = [scope.section(name) for name in ("rope_parameters", "rope_scaling") for scope in (top, text)]
    sections = [{**section, "rope_type": section.get("rope_type", section.get("type"))} for section in sections]
    sections.sort(key=lambda section: section["rope_type"] not in (None, "default"))
    beside = {name: text.values.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    rope = Fields(text.file, beside, *sections)
    rope.require({"rope_type": ("default", "mrope", "yarn")})  # for text, mrope is the default rotation
    yarn = _read_yarn(rope, context) if rope.values.get("rope_type") == "yarn" else None
    if yarn is None and rope.values.get("factor", 1) != 1:
        raise rope.refuse("factor", 'it has no effect unless rope_type is "yarn"')
    return Rope(rope.get("rope_theta", Positive, 10_000), rope.get("partial_rotary_factor", Positive, 0.25), yarn)


def _read_yarn(rope: Fields, context: int) -> Yarn:
    original = rope.get("original_max_position_embeddings", Size, context)
    factor = rope.get("factor", Positive, context / original if context > original else None)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    weighted = rope.values.get("mscale") and rope.values.get("mscale_all_dim")
    default = gain(rope.get("mscale", Positive)) / gain(rope.get("mscale_all_dim", Positive)) if weighted else gain(1)
    return Yarn(
        factor,
        original,
        rope.get("attention_factor", Positive, default),
        rope.get("beta_fast", Positive, 32),
        rope.get("beta_slow", Positive, 1),
        bool(rope.get("truncate", Flag, True)),
    )


def _generation(folder: Path) -> Fields:
    file = folder / GENERATION
    return Fields(file, read_json(file) if file.exists() or file.is_symlink() else {})


def read_end_tokens(folder: Path, overrides: Mapping[str, Any] | None = None) -> tuple[int, ...]:
    tokens = []
    for scope in (_generation(folder), *scopes(folder, overrides)):
        value = scope.get("eos_token_id", int | list[int], [])
        tokens += value if isinstance(value, list) else [value]
    return tuple(dict.fromkeys(tokens))


def read_sampling_defaults(folder: Path) -> dict[str, float]:
    return sampling_defaults(folder / GENERATION, _generation(folder).values)


def sampling_defaults(source: Path | str, values: Mapping[str, Any]) -> dict[str, float]:
    """The numbers in a generation config. The engine checks their ranges, which are those of a request's fields."""
    generation = Fields(source, values)
    given = (name for name in SAMPLING if name in generation.values)
    defaults = {name: generation.get(name, int if name == "top_k" else float, strict=False) for name in given}
    return defaults if generation.get("do_sample", Flag, True) else {**defaults, "temperature": 0.0}
