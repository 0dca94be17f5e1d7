"""The model's shape. Fields are named as in the Hugging Face text config."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count, islice

import numpy as np

from jgdn.common.sizes import GROUP
from jgdn.model.vision_config import VisionConfig

DELTA = "linear_attention"
ATTENTION = "full_attention"
FP8_BLOCK = GROUP  # an FP8 weight has one scale for each square of this side


@dataclass(frozen=True)
class Yarn:
    """YaRN (Peng et al. 2023): slow rotations are stretched by `factor`, fast ones kept, those between blended."""

    factor: float
    original_max_position_embeddings: int
    attention_factor: float
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True


@dataclass(frozen=True)
class Rope:
    theta: float = 1e7
    partial_rotary_factor: float = 0.25
    yarn: Yarn | None = None


@dataclass(frozen=True)
class Indexer:
    """Sparse attention's index, by which a query chooses the groups of tokens that it attends to."""

    heads: int = 4
    head_dim: int = 128
    budget: int = 2048  # the tokens in the chosen groups
    group_size: int = 4

    @property
    def groups(self) -> int:
        return self.budget // self.group_size


@dataclass(frozen=True)
class NGramHash:
    """How one layer's n-gram embedding finds its rows. A checkpoint stores these numbers as tensors."""

    layer: int  # that it comes before, from 0
    multipliers: tuple[int, ...]  # of a token's id, and of each one before it
    sizes: tuple[int, ...]  # the rows of each head's table
    offsets: tuple[int, ...]  # where each of those starts in the checkpoint's one table


@dataclass(frozen=True)
class NGrams:
    """The hashed n-gram embeddings, which a checkpoint calls `ple`."""

    hashes: tuple[NGramHash, ...]
    end_token: int  # no n-gram reaches back past it, and it stands for the tokens that are not there
    embed_dim: int  # of all heads' rows side by side
    head_dim: int
    size: int = 3  # tokens in the longest n-gram, and also the convolution's dilation
    conv_kernel_size: int = 4

    @property
    def conv_history(self) -> int:
        return (self.conv_kernel_size - 1) * self.size

    @classmethod
    def of(cls, layers: Sequence[int], rows: int, heads: int, embed_dim: int, size: int = 3, **fields: int) -> "NGrams":
        """With hashes for a model that has no checkpoint. As published, heads have the primes from `rows` on."""
        primes = (n for n in count(max(rows, 2)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
        multipliers, hashes = tuple(pow(3, 40 + 7 * i, 2**43) for i in range(size)), []
        for layer in layers:
            sizes = tuple(islice(primes, heads))
            hashes.append(NGramHash(layer, multipliers, sizes, (0, *accumulate(sizes[:-1]))))
        return cls(tuple(hashes), embed_dim=embed_dim, head_dim=embed_dim // heads, size=size, **fields)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The defaults are what the published models have in common."""

    architecture: str = "qwen3_5"  # a key of `ARCHITECTURES`
    vocab_size: int = 248_320
    hidden_size: int
    intermediate_size: int = 0  # unused when there are experts
    layer_types: tuple[str, ...]
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int = 256
    linear_num_key_heads: int = 16
    linear_num_value_heads: int
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_conv_kernel_dim: int = 4
    output_gate_type: str = "silu"  # of the delta rule: that or "sigmoid"
    rms_norm_eps: float = 1e-6
    max_position_embeddings: int = 262_144
    tie_word_embeddings: bool = False
    num_experts: int = 0  # 0 for a dense model
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    shared_expert_intermediate_size: int = 0
    hc_count: int = 0  # residual streams, in a model that has several
    hc_lowrank: int = 0  # the rank at which they are mixed
    indexer: Indexer | None = None
    ngrams: NGrams | None = None
    mtp: bool = True
    rope: Rope = Rope()
    # The FP8 cache holds keys and values divided by these: a pair for each attention layer, then the MTP head's
    kv_scales: tuple[tuple[float, float], ...] = ()
    vision: VisionConfig | None = None  # only where the tower is loaded

    @property
    def num_hidden_layers(self) -> int:
        return len(self.layer_types)

    @property
    def hidden_state_size(self) -> int:
        """The width of a token's hidden state: what the output head reads, and then any residual streams."""
        return (1 + self.hc_count) * self.hidden_size

    @property
    def conv_channels(self) -> int:
        """The width of the delta rule's q, k and v side by side."""
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        return 2 * keys + self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rope.partial_rotary_factor)

    def rope_frequencies(self) -> tuple[np.ndarray, float]:
        """Radians per position, f32[rotary_dim / 2], and the factor on cos and sin."""
        dim, theta, yarn = self.rotary_dim, self.rope.theta, self.rope.yarn
        pairs = np.arange(dim // 2)
        frequencies = theta ** (-2.0 * pairs / dim)
        if yarn is None:
            return frequencies.astype(np.float32), 1.0

        def pair_turning(times: float) -> float:
            """The pair that turns this many times over the original context."""
            return dim * math.log(yarn.original_max_position_embeddings / (times * 2 * math.pi)) / (2 * math.log(theta))

        low, high = pair_turning(yarn.beta_fast), pair_turning(yarn.beta_slow)
        if yarn.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, dim - 1)
        stretched = np.clip((pairs - low) / ((high - low) or 0.001), 0, 1)
        frequencies = frequencies * (1 - stretched + stretched / yarn.factor)
        return frequencies.astype(np.float32), yarn.attention_factor

    def shard(self, n: int) -> "ModelConfig":
        """The config of one of n devices' shards. `sharding.check_size` says whether n divides the model."""
        return replace(
            self,
            vocab_size=self.vocab_size // n,
            intermediate_size=self.intermediate_size // n,
            num_attention_heads=self.num_attention_heads // n,
            num_key_value_heads=max(1, self.num_key_value_heads // n),
            linear_num_key_heads=self.linear_num_key_heads // n,
            linear_num_value_heads=self.linear_num_value_heads // n,
            moe_intermediate_size=self.moe_intermediate_size // n,
            shared_expert_intermediate_size=self.shared_expert_intermediate_size // n,
            ngrams=self.ngrams and replace(self.ngrams, head_dim=self.ngrams.head_dim // n),
        )


def interleave_layers(layers: int, full_attention_interval: int = 4) -> tuple[str, ...]:
    return tuple(DELTA if (i + 1) % full_attention_interval else ATTENTION for i in range(layers))


def _published(layers: int, width: int, mlp: int, queries: int, kv: int, values: int, tied: bool) -> ModelConfig:
    return ModelConfig(
        layer_types=interleave_layers(layers),
        hidden_size=width,
        intermediate_size=mlp,
        num_attention_heads=queries,
        num_key_value_heads=kv,
        linear_num_value_heads=values,
        tie_word_embeddings=tied,
    )


SHAPES: dict[str, ModelConfig] = {
    "0.8B": _published(24, 1024, 3584, 8, 2, 16, tied=True),
    "2B": _published(24, 2048, 6144, 8, 2, 16, tied=True),
    "4B": _published(32, 2560, 9216, 16, 4, 32, tied=True),
    "9B": _published(32, 4096, 12288, 16, 4, 32, tied=False),
    "27B": _published(64, 5120, 17408, 24, 4, 48, tied=False),
    "35B-A3B": replace(
        _published(40, 2048, 0, 16, 2, 32, tied=False),
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
}
SHAPES["Qwen4-35B-A3B"] = replace(
    SHAPES["35B-A3B"],
    architecture="qwen4",
    max_position_embeddings=1_048_576,
    output_gate_type="sigmoid",
    hc_count=4,
    hc_lowrank=256,
    indexer=Indexer(),
    ngrams=NGrams.of([1], rows=10_000_000, heads=16, embed_dim=2048, end_token=248_044),
)
