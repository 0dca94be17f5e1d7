"""The training loop of `jgdn train`. It uses the model only as any program can, so it is the one to copy."""

import math
import time
from argparse import Namespace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import jgdn
from jgdn.train.data import Rows

DRAFTS = 4  # that the MTP head learns to make in a row


def train(args: Namespace, rows: Rows, held_out: Rows, checkpoints: ocp.CheckpointManager, out: Path) -> None:
    """Trains from the latest of the `checkpoints`, if there is one, and writes the model to `out`."""
    adapter = None if args.full else jgdn.Adapter.new(args.model, r=args.lora_r, lora_alpha=args.lora_alpha)
    dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    jit = partial(jax.jit, compiler_options=jgdn.GPU_OPTIONS if jax.default_backend() == "gpu" else None)
    types = {"param_dtype": "float32"} if args.full else {"quantization": args.quantization}
    mesh = jax.make_mesh((jax.device_count(),), ("fsdp",))
    model, params = jgdn.load(args.model, dtype=dtype, mesh=mesh, **types)
    params.pop("visual", None)  # there are no images, and `save` copies the base's tower

    # What trains is in float32: the adapter or all weights, and the MTP head, which must follow the model to draft it.
    head = {"mtp": jax.tree.map(_float32, params.pop("mtp"), is_leaf=_is_quantised)} if "mtp" in params else {}
    frozen, trained = ({}, params) if args.full else (params, jax.device_put(adapter, jax.NamedSharding(mesh, jax.P())))
    weights: Any = {"model": trained, "head": head}

    def assembled(weights: Any, frozen: Any) -> Any:
        return (weights["model"] if args.full else weights["model"].apply(frozen)) | weights["head"]

    def sums(weights: Any, frozen: Any, batch: Rows) -> jax.Array:
        """The model's loss over the assistant's tokens, and the MTP head's over all: it learns from the model, so any
        text serves, and more of it keeps the head general."""
        outputs: Any = model.apply(
            {"params": assembled(weights, frozen)},
            batch.ids,
            batch.segment_ids > 0,
            segment_ids=batch.segment_ids,
            drafts=DRAFTS if head else 0,
            method="outputs",
        )
        return jnp.stack([-(outputs.logprobs * batch.trained[:, 1:]).sum(), outputs.mtp_loss.sum()])

    steps = args.epochs * math.ceil(len(rows.ids) / args.batch_size)

    def adamw(rate: float) -> optax.GradientTransformation:
        def schedule(step: Any) -> Any:
            return rate * jnp.minimum((step + 1) / math.ceil(steps / 20), 1) * (1 - step / steps)

        return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=0))

    rates = {"model": args.learning_rate, "head": args.mtp_learning_rate}
    optimizer = optax.partition({part: adamw(rate) for part, rate in rates.items()}, {part: part for part in rates})

    @partial(jit, donate_argnums=(0, 1))
    def update(weights: Any, state: Any, frozen: Any, batch: Rows) -> tuple[Any, Any, jax.Array]:
        def loss(weights: Any) -> tuple[jax.Array, jax.Array]:
            means = sums(weights, frozen, batch) / _counts(batch)
            return means.sum(), means

        gradients, means = jax.grad(loss, has_aux=True)(weights)
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, jnp.append(means, optax.tree.norm(gradients))

    score = jit(sums)

    def evaluate(weights: Any) -> None:
        if batches := list(held_out.batches(args.batch_size, np.arange(len(held_out.ids)))):
            loss, mtp = sum(np.asarray(score(weights, frozen, batch)) for batch in batches) / _counts(held_out)
            print(f"held out: loss {loss:.4f}  MTP loss {mtp:.4f}", flush=True)

    with jax.set_mesh(mesh):
        state, done = jax.jit(optimizer.init)(weights), checkpoints.latest_step() or 0
    if done:
        leaves, structure = jax.tree.flatten((weights, state))
        like = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in leaves]
        for leaf in leaves:  # to make room
            leaf.delete()
        weights, state = jax.tree.unflatten(structure, checkpoints.restore(done, args=ocp.args.StandardRestore(like)))
        print(f"Resuming after step {done}.", flush=True)
    evaluate(weights)

    rng = np.random.default_rng(args.seed)
    batches = (b for _ in range(args.epochs) for b in rows.batches(args.batch_size, rng.permutation(len(rows.ids))))
    for step, batch in enumerate(islice(batches, done, None), done + 1):
        start = time.monotonic()
        weights, state, metrics = update(weights, state, frozen, batch)
        loss, mtp, norm = np.asarray(metrics)
        if not np.isfinite(loss + mtp + norm):
            raise ValueError(f"The loss or its gradient is not finite at step {step}. Try a lower --learning-rate.")
        speed = np.count_nonzero(batch.segment_ids) / (time.monotonic() - start)
        print(f"step {step}/{steps}: loss {loss:.4f}  MTP loss {mtp:.4f}  {speed:,.0f} tokens/s", flush=True)
        if step % args.save_steps == 0 or step == steps:
            checkpoints.save(step, args=ocp.args.StandardSave(jax.tree.leaves((weights, state))))
            evaluate(weights)

    checkpoints.wait_until_finished()
    jgdn.save(assembled(weights, frozen), out, base=args.model)
    if not args.full:
        weights["model"].save(out / "adapter")


def _counts(rows: Rows) -> jax.Array:
    """The tokens that each of the two losses is over."""
    return jnp.stack([rows.trained.sum(), (rows.segment_ids > 0).sum()]).clip(1)


def _is_quantised(weight: Any) -> bool:
    return hasattr(weight, "dense")


def _float32(weight: Any) -> jax.Array:
    values = jax.device_get(weight).dense(jnp.float32) if _is_quantised(weight) else weight.astype(jnp.float32)
    return jax.device_put(values, jax.tree.leaves(weight)[0].sharding)
