"""What a trainer needs from the Flax model: packed documents, losses, bounded memory and several devices."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jgdn
from jgdn.checkpoint.stored import Matrix
from jgdn.model.config import DELTA
from jgdn.pallas import sequences
from jgdn.pallas.weights import Dense, Experts, Mlp
from tests.checkpoints import BLOCK_SHAPE, TWO_LAYERS, write_checkpoint

LENGTHS = [70, 1, 2, 55, 64, 85]  # they end within blocks and on their edges, and one spans two chunks of queries
IDS = np.random.default_rng(0).integers(0, 512, (1, sum(LENGTHS)))
SEGMENTS = np.repeat([3, 1, 3, 0, 2, 7], LENGTHS)[None]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), moe=True, **TWO_LAYERS)


@pytest.fixture(scope="module")
def loaded(folder):
    return jgdn.load(folder)


def assert_close(got, want):
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        assert np.linalg.norm(np.asarray(a) - np.asarray(b)) <= 1e-4 * np.linalg.norm(b), path


def with_gradients(model):
    def loss(params, ids, mask, segments):
        out = model.apply({"params": params}, ids, mask, segment_ids=segments, drafts=2, method="outputs")
        return (out.mtp_loss - out.logprobs).sum(), out

    return jax.jit(jax.grad(loss, has_aux=True))


def test_packed_documents_get_the_outputs_and_gradients_that_they_get_alone(loaded):
    model, params = loaded
    mask = np.arange(IDS.size) < np.array(LENGTHS)[:, None]
    apart, packed, segments = np.zeros((3, *mask.shape), int)
    apart[mask], packed[0], segments[0] = IDS[0], IDS[0], SEGMENTS[0]
    first_row = np.broadcast_to(np.arange(len(mask))[:, None] == 0, mask.shape)

    run = with_gradients(model)
    (got_gradients, got), (gradients, want) = (
        run(params, packed, first_row, segments),
        run(params, apart, mask, 0 * apart),
    )
    assert_close(got_gradients, gradients)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = (np.pad(x, ((0, 0), (1, 0))) if x.ndim == 2 else np.asarray(x) for x in (a, b))
        assert_close(a[0], b[mask])
        assert b[mask].any() and not a[1:].any() and not b[~mask].any()
    assert [x.shape for x in got.router_logits] == [(*mask.shape, 6)] * 2


def test_the_losses_are_those_of_the_logits_and_the_mtp_loss_trains_only_its_head(loaded, monkeypatch):
    monkeypatch.setattr(sequences, "LOGIT_CHUNK", 16)
    (model, params), ids = loaded, IDS[:, :37]

    def mtp_loss(params):
        out = model.apply({"params": params}, ids, drafts=2, method="outputs")
        return out.mtp_loss.sum(), out

    gradients, out = jax.jit(jax.grad(mtp_loss, has_aux=True))(params)
    predict = partial(model.apply, method=lambda m: [jax.nn.log_softmax(m.logits(x))[0] for x in m.predict(ids, 2)])
    target, *drafts = map(np.asarray, jax.jit(predict)({"params": params}))
    assert_close(out.logprobs[0], target[np.arange(36), ids[0, 1:]])
    want = np.zeros(36)
    for ahead, draft in enumerate(drafts, 1):
        want[ahead:] += optax.kl_divergence(draft[: -1 - ahead], np.exp(target[ahead:-1])) / 2
    assert_close(out.mtp_loss[0], want)
    assert all(np.any(x) for x in jax.tree.leaves(gradients.pop("mtp")))
    assert not any(np.any(x) for x in jax.tree.leaves(gradients))


def test_segment_ids_are_refused_as_a_mask(loaded):
    model, params = loaded
    with pytest.raises(ValueError, match="segment_ids="):
        model.apply({"params": params}, IDS, SEGMENTS)
    jitted = jax.jit(partial(model.apply, method="logprobs"))
    with pytest.raises(Exception, match="mask must hold only 0 and 1, but has 3"):
        jitted({"params": params}, IDS, SEGMENTS).block_until_ready()
    assert np.count_nonzero(jitted({"params": params}, IDS, (SEGMENTS == 3).astype(int))) == 71


def abstract_loss(model, tokens, **changes):
    """A loss of the model with these changes to its config, and its abstract arguments."""
    model = model.clone(config=replace(model.config, mtp=False, **changes))
    ids = jax.ShapeDtypeStruct((1, tokens), jnp.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), ids)
    return lambda params, ids: model.apply(params, ids, method="logprobs").sum(), (params, ids)


@pytest.mark.slow
def test_memory_is_linear_in_the_tokens_and_never_holds_all_the_logits(loaded):
    def temporaries(tokens, **changes):
        loss, arguments = abstract_loss(loaded[0], tokens, **changes)
        return jax.jit(jax.grad(loss)).lower(*arguments).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(40_960) < 11 * temporaries(4096)
    assert temporaries(40_960, vocab_size=65_536) < 40_960 * 65_536 * 4 / 3


def test_more_layers_add_no_trace_and_keep_only_their_inputs(loaded):
    """What is kept is read from JAX, since XLA for CPUs may undo rematerialisation."""

    def matmuls_and_kept(layers):
        loss, arguments = abstract_loss(loaded[0], 4096, layer_types=(DELTA,) * layers)
        kept = jax.eval_shape(lambda *arguments: jax.vjp(loss, *arguments)[1], *arguments)
        matmuls = jax.jit(jax.grad(loss)).lower(*arguments).as_text().count("dot_general")
        return matmuls, sum(x.size for x in jax.tree.leaves(kept)) - sum(x.size for x in jax.tree.leaves(arguments))

    (matmuls, kept), (more_matmuls, more_kept) = matmuls_and_kept(2), matmuls_and_kept(6)
    assert more_matmuls == matmuls > 0
    assert 0 < (more_kept - kept) / 4 < 1.1 * 4096 * loaded[0].config.hidden_size


def test_the_matmuls_results_are_kept_only_if_those_of_all_layers_fit(loaded):
    model, params = loaded
    ids, c = np.random.default_rng(0).integers(0, 256, (1, 64)), model.config

    def kept_and_gradients(spare_bytes):
        apply = model.clone(spare_bytes=spare_bytes).apply
        backward = jax.vjp(lambda params: apply({"params": params}, ids, method="logprobs").sum(), params)[1]
        return sum(x.nbytes for x in jax.tree.leaves(backward)), backward(1.0)

    (least, want), (most, got) = kept_and_gradients(0), kept_and_gradients(2**30)
    assert model.spare_bytes == 0 and most - least > c.num_hidden_layers * 64 * 2 * c.hidden_size * 4
    for room in np.linspace(0.5, 1.5, 5) * (most - least):
        assert kept_and_gradients(int(room))[0] - least <= room
    assert_close(got, want)


@pytest.mark.parametrize("favourite", [0, 100], ids=["even", "one takes all"])
def test_experts_cost_at_most_twice_the_chosen_ones_and_drop_no_token(favourite):
    rng, count, tokens = np.random.default_rng(0), 32, 200
    x = np.abs(rng.normal(size=(tokens, 64))).astype(np.float32)
    router, gate_up, down = (rng.normal(0, 0.1, (count, *s)).astype(np.float32) for s in [(64,), (256, 64), (64, 128)])
    router[5] += favourite / 1000
    moe = Experts(
        router, router[:1], Mlp(Dense(gate_up), Dense(down)), Mlp(Dense(gate_up[0, :2]), Dense(np.zeros((64, 1))))
    )
    compiled = jax.jit(partial(sequences.experts_sequences_reference, top_k=1)).lower(x, moe).compile()
    chosen = (x @ router.T).argmax(axis=1)
    gate, up = np.split(np.einsum("td,tid->ti", x, gate_up[chosen]), 2, axis=1)
    assert_close(compiled(x, moe)[0], np.einsum("ti,tdi->td", gate / (1 + np.exp(-gate)) * up, down[chosen]))
    assert (np.mean(chosen == 5) > 0.95) == bool(favourite)
    assert 1 < compiled.cost_analysis()["flops"] / (2 * tokens * (gate_up[0].size + down[0].size)) < 2.5


def test_parameters_keep_small_updates_unless_bfloat16_is_asked_for(folder):
    def moved(**types):
        model, params = jgdn.load(folder, **types)
        optimizer, matrix = optax.adamw(1e-5), params["embed"]
        updates = optimizer.update(jnp.ones_like(matrix), optimizer.init(matrix), matrix)[0]
        assert jax.eval_shape(model.init, jax.random.key(0), IDS[:, :1])["params"]["embed"].dtype == matrix.dtype
        return model.dtype, np.mean(optax.apply_updates(matrix, updates) != matrix)

    assert moved(dtype="bfloat16", param_dtype="float32") == (jnp.bfloat16, 1)
    assert moved(dtype="bfloat16")[1] < 0.2


@pytest.mark.slow
def test_data_and_fsdp_sharding_give_one_devices_outputs_and_gradients(folder, loaded, monkeypatch):
    mesh, read, reads = jax.make_mesh((2, 2), ("data", "fsdp")), Matrix.read, []
    monkeypatch.setattr(Matrix, "read", lambda self, rows, dtype: reads.append(len(rows)) or read(self, rows, dtype))
    model, params = jgdn.load(folder, mesh=mesh)
    assert params["embed"].addressable_data(1).shape == (256, 48) and max(reads) == 256

    ids, segments = (x[0, :200].reshape(4, 50) for x in (IDS, SEGMENTS))
    batch = ids, ids % 7 > 0, segments
    gradients, out = with_gradients(model)(params, *batch)
    assert_close((gradients, out), want := with_gradients(loaded[0])(loaded[1], *batch))
    assert out.logprobs.addressable_data(0).shape == (1, 49)
    for gradient, parameter in zip(jax.tree.leaves(gradients), jax.tree.leaves(params), strict=True):
        assert gradient.sharding.is_equivalent_to(parameter.sharding, parameter.ndim)

    # The caller splits the batch over only one of the axes, and there is no jit around the call.
    ids, mask, segments = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data")))
    logprobs = model.apply({"params": params}, ids, mask, segment_ids=segments, method="logprobs")
    assert logprobs.addressable_data(0).shape == (2, 49)
    assert_close(logprobs, want[1].logprobs)


@pytest.mark.slow
def test_an_adapter_trains_over_a_sharded_quantised_base_with_a_batch_that_does_not_divide(tmp_path):
    base = write_checkpoint(tmp_path, mtp=False, **BLOCK_SHAPE, **TWO_LAYERS)

    def gradients(mesh):
        model, params = jgdn.load(base, quantization="int4", mesh=mesh)
        assert len(params["layers_0"]["mlp"]["gate_up"].q.addressable_data(0)) == (256 if mesh else 512)

        def loss(adapter, params):
            return model.apply({"params": adapter.apply(params)}, IDS[:, :20], method="logprobs").sum()

        return jax.jit(jax.value_and_grad(loss))(jgdn.Adapter.new(base), params)

    assert_close(gradients(jax.make_mesh((2,), ("fsdp",))), gradients(None))


@pytest.mark.slow
def test_images_and_packing_on_two_devices(tmp_path):
    pytest.importorskip("torch")
    from PIL import Image

    from tests import vision

    folder, rng = vision.save(vision.build(), tmp_path), np.random.default_rng(0)
    pictures = [Image.fromarray(rng.integers(0, 256, size, np.uint8)) for size in [(24, 32, 3), (32, 24, 3)]]
    (first, a), (second, b) = (vision.inputs([{"role": "user", "content": [{"image": x}]}]) for x in pictures)
    pixels = {name: np.concatenate([a[name], b[name]]) for name in a}

    def logprobs(ids, mesh=None, **keywords):
        model, params = jgdn.load(folder, mesh=mesh)
        return np.asarray(
            jax.jit(partial(model.apply, method="logprobs", **pixels, **keywords))({"params": params}, ids)
        )

    apart = logprobs(np.array([first, second]), jax.make_mesh((2,), ("fsdp",)))
    packed = logprobs(np.array([first + second]), segment_ids=np.repeat([[0, 1]], len(first), axis=1))
    assert_close(packed[0], np.concatenate([apart[0], [0], apart[1]]))
