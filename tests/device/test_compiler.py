"""Choosing and checking kernels, with small stand-ins for them that run anywhere."""

import logging
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jgdn.device.compiler import Compiler, Program
from jgdn.device.store import Store
from jgdn.engine.plan import kernel_card
from jgdn.errors import EngineError
from jgdn.model.sharding import make_mesh
from jgdn.pallas import reuse
from jgdn.pallas.cards import H100, Card
from jgdn.pallas.kernels import obstacle
from jgdn.pallas.op import Candidate, Op

traced = []


def reference(x):
    return 2 * x


def nearly(x):
    traced.append(x.shape)
    return 2.001 * x


def wrong(x):
    return 2.2 * x


def wrong_when_long(x):
    return (2.002 if len(x) < 100 else 3) * x


def not_a_number(x):
    return jnp.nan * x


def unlowerable(x):
    raise NotImplementedError("no such layout")


@pytest.fixture(autouse=True)
def on_this_platform(monkeypatch):
    monkeypatch.setattr(reuse, "PLATFORM", "cuda" if jax.default_backend() == "gpu" else "cpu")
    monkeypatch.setattr(reuse.WORKERS, "most", 0)


def double(*kernels, cards=("9.0",)):
    return Op(
        "double",
        reference,
        tuple(Candidate(run, cards, lambda x: {"an even length": len(x) % 2 == 0}) for run in kernels),
    )


def factor(compiler, op, size=8):
    whole = NamedSharding(make_mesh(1), P())
    program = Program(
        ("twice",), lambda kernels, x: kernels(op, x), (jax.ShapeDtypeStruct((size,), "f", sharding=whole),), whole
    )
    return round(float(compiler.start(program).result()(jnp.ones(size))[0]), 4)


def compiler(**options):
    return Compiler(make_mesh(1), exact=True, card=H100, **options)


@pytest.mark.parametrize("kernel", [wrong, not_a_number, unlowerable])
def test_a_kernel_that_fails_gives_way_with_one_warning_unless_it_was_asked_for(caplog, kernel):
    forgiving, op = compiler(), double(kernel)
    with caplog.at_level(logging.WARNING):
        assert factor(forgiving, op) == factor(forgiving, op, 16) == 2
    assert forgiving.backend == "pallas+xla"
    assert len(caplog.records) == 1 and kernel.__name__ in caplog.text
    with pytest.raises(EngineError, match=f"double cannot run.*{kernel.__name__}"):
        factor(compiler(strict=True), op)


def test_the_first_candidate_that_serves_a_call_and_passes_runs_it(caplog):
    strict = compiler(strict=True)
    assert factor(strict, double(wrong, nearly)) == 2.001 and strict.backend == "pallas"
    assert len(caplog.records) == 1 and "wrong failed its check" in caplog.text
    with pytest.raises(EngineError, match="nearly needs an even length"):
        factor(strict, double(nearly), 7)
    with pytest.raises(EngineError, match="no kernel is written for this card"):
        factor(strict, double(nearly, cards=("8.0",)))


def test_each_shape_that_will_run_is_checked():
    forgiving, op = compiler(), double(wrong_when_long)
    assert (factor(forgiving, op, 8), factor(forgiving, op, 200)) == (2.002, 2)


def test_only_a_program_whose_kernels_passed_is_stored_and_it_is_not_checked_again(tmp_path, caplog):
    def start():
        reuse.lowered_once.cache_clear()
        return compiler(store=Store(tmp_path, jax.devices()[:1]))

    assert factor(start(), double(wrong)) == 2 and not list(tmp_path.iterdir())
    traced.clear()
    assert factor(start(), double(nearly)) == factor(start(), double(nearly)) == 2.001 and len(traced) == 1
    for _ in range(2):
        caplog.clear()
        assert factor(later := start(), double(nearly), 7) == 2
        assert later.backend == "pallas+xla" and "an even length" in caplog.text


def test_older_cards_and_float32_run_on_xla_and_say_why(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    hopper, ada, turing = (
        SimpleNamespace(platform="gpu", compute_capability=c, device_kind=k, core_count=n)
        for c, k, n in (("9.0", "H100", 132), ("8.9", "RTX 4090", 128), ("7.5", "T4", 40))
    )
    assert kernel_card("auto", hopper, jnp.bfloat16) == H100 and kernel_card("xla", hopper, jnp.bfloat16) is None
    assert kernel_card("auto", ada, jnp.bfloat16) == Card("8.9", 128)
    assert kernel_card("portable", hopper, jnp.bfloat16).only_portable
    assert kernel_card("auto", turing, jnp.bfloat16) is kernel_card("auto", hopper, jnp.float32) is None
    assert "this is T4" in obstacle(turing, jnp.bfloat16) and "not float32" in obstacle(hopper, jnp.float32)
