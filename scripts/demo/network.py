"""The demo model as it is trained: differentiable, on whole rows, with weights under their Hugging Face names.

The engine's own model is forward-only and built around its caches, so it cannot serve here.
Axes: B rows, T tokens, D model width, H heads, N chunks of C tokens, K and V head widths.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scripts.demo.corpus import VOCAB

Weights = dict[str, jax.Array]

WIDTH, MLP = 256, 1024
LAYER_TYPES = ["linear_attention"] * 3 + ["full_attention"]
QUERY_HEADS, HEAD, ROTARY, ROPE_BASE = 2, 256, 64, 10_000_000  # one KV head
DELTA_HEADS, DELTA_HEAD, TAPS = 2, 128, 4  # as many key heads as value heads
EPS = 1e-6
CHUNK = 128
EMBEDDING = "model.embed_tokens.weight"


def initial_weights(rng: np.random.Generator) -> dict[str, np.ndarray]:
    def matrix(rows: int, columns: int, gain: float = 0.5) -> np.ndarray:
        return rng.normal(0, gain * columns**-0.5, (rows, columns))

    def layer(prefix: str, kind: str) -> dict[str, np.ndarray]:
        values = DELTA_HEADS * DELTA_HEAD
        tensors = {
            "input_layernorm.weight": np.zeros(WIDTH),
            "post_attention_layernorm.weight": np.zeros(WIDTH),
            "mlp.gate_proj.weight": matrix(MLP, WIDTH),
            "mlp.up_proj.weight": matrix(MLP, WIDTH),
            "mlp.down_proj.weight": matrix(WIDTH, MLP, 0.1),
        }
        if kind == "full_attention":
            tensors |= {
                "self_attn.q_proj.weight": matrix(2 * QUERY_HEADS * HEAD, WIDTH),
                "self_attn.k_proj.weight": matrix(HEAD, WIDTH),
                "self_attn.v_proj.weight": matrix(HEAD, WIDTH),
                "self_attn.o_proj.weight": matrix(WIDTH, QUERY_HEADS * HEAD, 0.1),
                "self_attn.q_norm.weight": np.zeros(HEAD),
                "self_attn.k_norm.weight": np.zeros(HEAD),
            }
        else:
            tensors |= {
                "linear_attn.in_proj_qkv.weight": matrix(3 * values, WIDTH),
                "linear_attn.in_proj_z.weight": matrix(values, WIDTH),
                "linear_attn.in_proj_a.weight": matrix(DELTA_HEADS, WIDTH),
                "linear_attn.in_proj_b.weight": matrix(DELTA_HEADS, WIDTH),
                "linear_attn.conv1d.weight": rng.uniform(-0.5, 0.5, (3 * values, 1, TAPS)),
                "linear_attn.A_log": np.zeros(DELTA_HEADS),
                "linear_attn.dt_bias": np.linspace(-5, -2.5, DELTA_HEADS),  # memories of 150 and 12 tokens
                "linear_attn.norm.weight": np.ones(DELTA_HEAD),
                "linear_attn.out_proj.weight": matrix(WIDTH, values, 0.1),
            }
        return {prefix + name: tensor for name, tensor in tensors.items()}

    weights = {EMBEDDING: matrix(VOCAB, WIDTH, 0.8), "mtp.fc.weight": matrix(WIDTH, 2 * WIDTH)}
    for name in ("model.norm", "mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"):
        weights[f"{name}.weight"] = np.zeros(WIDTH)
    for index, kind in enumerate(LAYER_TYPES):
        weights |= layer(f"model.layers.{index}.", kind)
    weights |= layer("mtp.layers.0.", "full_attention")
    return {name: tensor.astype(np.float32) for name, tensor in weights.items()}


def predict(weights: Weights, tokens: jax.Array, drafts: int, dtype: jnp.dtype = jnp.bfloat16) -> Iterator[jax.Array]:
    """Logits [B, T, vocab] of the target and then of each draft. The i-th, at t, predicts token t+1+i.

    Drafts are teacher-forced, so the last i positions of the i-th mean nothing. `dtype` is that of the products.
    """

    def norm(x: jax.Array, name: str) -> jax.Array:
        return (_rms(x) * (1 + weights[f"{name}.weight"])).astype(dtype)

    def layer(x: jax.Array, prefix: str, history: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
        normed = norm(x, f"{prefix}.input_layernorm")
        if delta := _scope(weights, f"{prefix}.linear_attn."):
            x += _gated_delta(delta, normed)
        else:
            x += _attention(_scope(weights, f"{prefix}.self_attn."), normed, history)
        return x + _mlp(_scope(weights, f"{prefix}.mlp."), norm(x, f"{prefix}.post_attention_layernorm"))

    x = embedded = weights[EMBEDDING][tokens]
    for index in range(len(LAYER_TYPES)):
        x = layer(x, f"model.layers.{index}", [])
    hidden = norm(x, "model.norm")
    yield _linear(hidden, weights[EMBEDDING])

    embedded = norm(embedded, "mtp.pre_fc_norm_embedding")
    history: list[tuple[jax.Array, jax.Array]] = []
    for draft in range(1, drafts + 1):
        joined = jnp.concatenate([jnp.roll(embedded, -draft, axis=1), norm(hidden, "mtp.pre_fc_norm_hidden")], axis=-1)
        x = _linear(joined, weights["mtp.fc.weight"]).astype(jnp.float32)
        hidden = norm(layer(x, "mtp.layers.0", history), "mtp.norm")
        yield _linear(hidden, weights[EMBEDDING])


def _scope(weights: Weights, prefix: str) -> Weights:
    return {name[len(prefix) :].removesuffix(".weight"): w for name, w in weights.items() if name.startswith(prefix)}


def _linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    return x @ weight.astype(x.dtype).T


def _rms(x: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + EPS)


def _mlp(w: Weights, x: jax.Array) -> jax.Array:
    return _linear(jax.nn.silu(_linear(x, w["gate_proj"])) * _linear(x, w["up_proj"]), w["down_proj"])


def _rotate(x: jax.Array, offset: int) -> jax.Array:
    """x [..., T, HEAD], whose token t stands at position t + offset."""
    frequencies = jnp.asarray(float(ROPE_BASE) ** -(np.arange(0, ROTARY, 2) / ROTARY), jnp.float32)
    angles = (jnp.arange(x.shape[-2]) + offset)[:, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second, rest = jnp.split(x, [ROTARY // 2, ROTARY], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def _attention(w: Weights, x: jax.Array, history: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
    """Causal attention that appends its keys and values to `history`, one entry for each draft step.

    As when decoding, a draft from position t sees the first step's entries up to t, then its own chain of drafts.
    """
    rows, length, _ = x.shape
    q, gate = jnp.split(_linear(x, w["q_proj"]).reshape(rows, length, QUERY_HEADS, -1).swapaxes(1, 2), 2, axis=-1)
    q = (_rotate(_rms(q) * (1 + w["q_norm"]), len(history)) * HEAD**-0.5).astype(x.dtype)  # [B, H, T, K]
    k = _rotate(_rms(_linear(x, w["k_proj"])) * (1 + w["k_norm"]), len(history)).astype(x.dtype)  # [B, T, K]
    history.append((k, _linear(x, w["v_proj"])))
    (keys, values), *chain = history

    scores = jnp.where(jnp.tri(length, dtype=bool), jnp.einsum("bhtk,bsk->bhts", q, keys).astype(jnp.float32), -1e30)
    chained = [jnp.sum(q.astype(jnp.float32) * key[:, None], axis=-1, keepdims=True) for key, _ in chain]
    top = jax.lax.stop_gradient(jnp.stack([scores.max(axis=-1, keepdims=True), *chained]).max(axis=0))
    shares = jnp.exp(scores - top)
    total = shares.sum(axis=-1, keepdims=True)
    o = jnp.einsum("bhts,bsv->bhtv", shares.astype(x.dtype), values).astype(jnp.float32)
    for score, (_, value) in zip(chained, chain, strict=True):
        o += jnp.exp(score - top) * value[:, None]
        total += jnp.exp(score - top)
    o = (o / total).astype(x.dtype) * jax.nn.sigmoid(gate)
    return _linear(o.swapaxes(1, 2).reshape(rows, length, -1), w["o_proj"])


def _gated_delta(w: Weights, x: jax.Array) -> jax.Array:
    rows, length, _ = x.shape

    def chunked(y: jax.Array) -> jax.Array:  # [B, T, H * any] -> f32[N, B, H, C, any]
        return y.reshape(rows, length // CHUNK, CHUNK, DELTA_HEADS, -1).transpose(1, 0, 3, 2, 4).astype(jnp.float32)

    def unit(y: jax.Array) -> jax.Array:
        return y * jax.lax.rsqrt(jnp.sum(y * y, axis=-1, keepdims=True) + 1e-6)

    padded = jnp.pad(_linear(x, w["in_proj_qkv"]), ((0, 0), (TAPS - 1, 0), (0, 0)))
    mixed = sum(padded[:, tap : tap + length] * w["conv1d"][:, 0, tap] for tap in range(TAPS))
    q, k, v = map(chunked, jnp.split(jax.nn.silu(mixed), 3, axis=-1))
    beta = jax.nn.sigmoid(_linear(x, w["in_proj_b"]).astype(jnp.float32))
    g = -jnp.exp(w["A_log"]) * jax.nn.softplus(_linear(x, w["in_proj_a"]) + w["dt_bias"])
    o = _delta_rule(unit(q) * DELTA_HEAD**-0.5, unit(k), v, chunked(g), chunked(beta))
    o = (_rms(o) * w["norm"]).astype(x.dtype).transpose(1, 0, 3, 2, 4).reshape(rows, length, -1)
    return _linear(o * jax.nn.silu(_linear(x, w["in_proj_z"])), w["out_proj"])


def _delta_rule(q: jax.Array, k: jax.Array, v: jax.Array, g: jax.Array, beta: jax.Array) -> jax.Array:
    """The chunked form, on [N, B, H, C, any]. Every exponent is at most zero, so no decay overflows."""
    g = jnp.cumsum(g, axis=-2)
    end = g[..., -1:, :]
    decay = jnp.exp(jnp.where(jnp.tri(CHUNK, dtype=bool), g - g.mT, -1e30))
    solve = _invert(jnp.tril((beta * k) @ k.mT * decay, -1))

    def advance(state: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        values, keys, faded_keys, fade = chunk
        written = values - keys @ state
        return fade * state + faded_keys.mT @ written, (state, written)

    chunks = (solve @ (beta * v), solve @ (beta * jnp.exp(g) * k), jnp.exp(end - g) * k, jnp.exp(end))
    _, (states, written) = jax.lax.scan(advance, jnp.zeros((*k.shape[1:3], DELTA_HEAD, DELTA_HEAD)), chunks)
    return (q * jnp.exp(g)) @ states + (q @ k.mT * decay) @ written


@jax.custom_jvp
def _invert(lower: jax.Array) -> jax.Array:
    """(I + lower)^-1 by doubling diagonal blocks, which unlike a power series stays accurate when keys repeat."""
    index = jnp.arange(CHUNK)
    distance = index[:, None] ^ index  # its top bit is the size of the two blocks that an entry joins
    inverse = jnp.eye(CHUNK) - jnp.where(distance == 1, lower, 0)
    for level in range(1, CHUNK.bit_length() - 1):
        inverse -= inverse @ jnp.where(distance >> level == 1, lower, 0) @ inverse
    return inverse


@_invert.defjvp
def _invert_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    inverse = _invert(*primals)
    return inverse, -inverse @ tangents[0] @ inverse
