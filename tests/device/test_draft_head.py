"""The draft head on trained output heads and their own hidden states. Random ones hide what goes wrong."""

import heapq
import inspect
import textwrap
from pydoc_data.topics import topics
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.device import draft_head, sampling
from jgdn.device.packing import in_eights
from jgdn.pallas.kernels import REFERENCES

pytestmark = pytest.mark.slow  # it downloads the models
TEXTS = [
    topics["execmodel"],
    heapq.__about__,
    *map(inspect.getsource, (textwrap.TextWrapper._wrap_chunks, heapq.merge)),
]


@pytest.fixture(scope="module", params=["135M", "360M"])
def trained(request):
    """A head's exact logits at 1,000 positions of prose and code, their hidden states in bfloat16, and its copy."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    name = f"HuggingFaceTB/SmolLM2-{request.param}-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    hidden = torch.cat([model.model(torch.tensor([tokenizer.encode(text)[:250]]))[0][0] for text in TEXTS])
    weight, gain = jnp.asarray(model.lm_head.weight.numpy(), jnp.bfloat16), model.model.norm.weight.numpy()
    head = jax.jit(draft_head.build)(weight, gain, draft_head.draftable(len(weight), None, 1))
    return model.lm_head(hidden).numpy(), jnp.asarray(hidden.numpy(), jnp.bfloat16), head


def rows_of(count, **settings):
    fields = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0} | settings
    seed = jnp.arange(2 * count, dtype=jnp.uint32).reshape(-1, 2)
    return SimpleNamespace(seed=seed, **{name: jnp.full(count, value) for name, value in fields.items()})


def test_the_best_token_is_among_the_finalists(trained):
    exact, hidden, head = trained
    finalists = draft_head.finalists(REFERENCES, head, hidden, rows_of(len(exact)), jnp.zeros(len(exact), int))
    kept = np.asarray(finalists == exact.argmax(axis=1)[:, None]).any(axis=1)
    confident = np.asarray(jax.nn.softmax(exact).max(axis=1) > 0.7)
    print(
        f"kept {kept.mean():.3f} of {len(kept)}, and {kept[confident].mean():.3f} of {confident.sum()} confident ones"
    )
    assert kept.mean() >= 0.97 and kept[confident].mean() >= 0.995 and confident.sum() > 200


def drawn_by_sorting(scores, logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits)
    odds = np.exp((logits[order] - logits.max()) / temperature, dtype=np.float64)
    odds = odds[odds >= min_p][: top_k or None]
    allowed = order[: len(odds)][odds.cumsum() - odds < top_p * odds.sum()]
    return allowed[scores[allowed].argmax()]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0, "top_k": 20, "top_p": 0.95},  # Qwen's two recommendations
        {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
        {"temperature": 1.0, "top_k": 1},
        {"temperature": 1.0, "top_p": 0.8},
        {"temperature": 1.0, "top_k": 100},
        {"temperature": 1.5, "min_p": 0.1},
    ],
    ids=str,
)
def test_a_drafter_that_equals_the_model_draws_the_models_token_under_its_filters(trained, settings):
    (exact, hidden), head = (x[::3] for x in trained[:2]), trained[2]
    rows, position = rows_of(len(exact), **settings), jnp.arange(len(exact))

    @jax.jit
    def draft(exact, hidden, head):
        finalists = draft_head.finalists(REFERENCES, head, in_eights(hidden), rows, position)
        drafted = draft_head.draw(jnp.take_along_axis(exact, finalists, axis=1), finalists, rows, position, 1)[0][:, 0]
        return drafted, exact + sampling.noise(rows, position[:, None], jnp.arange(exact.shape[1]))[:, 0]

    drafted, scores = map(np.asarray, draft(exact, hidden, head))
    want = np.array([drawn_by_sorting(*pair, **settings) for pair in zip(scores, exact, strict=True)])
    accepted, unfiltered = (drafted == want).mean(), (scores.argmax(axis=1) == want).mean()
    print(f"accepted {accepted:.3f}; unfiltered, even on the exact head, {unfiltered:.3f}")
    assert accepted >= 0.92 and accepted > unfiltered
