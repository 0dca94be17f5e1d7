"""Choosing and checking kernels, with small stand-ins for them that run anywhere."""

import logging
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.extend
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jgdn.common.workers import Workers
from jgdn.device.compiler import Compiler, Program
from jgdn.device.store import Store
from jgdn.errors import EngineError
from jgdn.model.sharding import make_mesh
from jgdn.pallas import reuse
from jgdn.pallas.cards import H100, Card
from jgdn.pallas.kernels import kernel_card, obstacle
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


def without_lowering(x):
    """A primitive that traces, and that no compiler knows."""
    primitive = jax.extend.core.Primitive("unknown")
    primitive.def_abstract_eval(lambda x: x)
    return primitive.bind(x)


def unlowerable(x):
    return 2 * without_lowering(x)


def misspelt(x):
    return 2 * y  # noqa: F821


def with_a_missing_attribute(x):
    return 2 * x.values


def with_a_wrong_call(x):
    return reference(x, 2)


def with_a_slip_of_shape(x):
    return x + x[1:]


def with_a_wrong_result_shape(x):
    return 2 * x[1:]


def unfinished(x):
    raise NotImplementedError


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


@pytest.mark.parametrize(
    ("kernel", "error"),
    [
        (misspelt, NameError),
        (with_a_missing_attribute, AttributeError),
        (with_a_wrong_call, TypeError),
        (with_a_slip_of_shape, TypeError),
        (with_a_wrong_result_shape, TypeError),
        (unfinished, NotImplementedError),
    ],
)
def test_a_bug_in_a_kernel_is_raised_and_does_not_give_way(kernel, error):
    with pytest.raises(error):
        factor(compiler(), double(kernel, nearly))


def test_so_is_one_in_a_worker_process_which_a_refusal_is_not(monkeypatch):
    monkeypatch.setattr(reuse, "WORKERS", Workers(1))
    reuse.lowered_once.cache_clear()
    with pytest.raises(RuntimeError, match=r"(?s)in misspelt.*NameError"):
        reuse.lowered_once(misspelt)(jnp.ones(8))
    with pytest.raises(reuse.Refused, match="unknown"):
        reuse.lowered_once(unlowerable)(jnp.ones(8))
    reuse.WORKERS.dismiss()


def test_so_is_a_bug_in_the_example_that_checks_it():
    with pytest.raises(AttributeError):
        factor(compiler(), replace(double(nearly), example=lambda noise, x: noise.like(x).values))


def test_a_kernel_that_the_device_refuses_gives_way(monkeypatch, caplog):
    def measure(self, choice):
        if choice.candidate.run is wrong:
            raise jax.errors.JaxRuntimeError("INTERNAL: too many resources requested for launch")
        return usual(self, choice)

    usual = Compiler._measure
    monkeypatch.setattr(Compiler, "_measure", measure)
    assert factor(compiler(), double(wrong, nearly)) == 2.001 and "too many resources" in caplog.text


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
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 1))
    hopper, ada, turing = (
        SimpleNamespace(platform="gpu", compute_capability=c, device_kind=k, core_count=n)
        for c, k, n in (("9.0", "H100", 132), ("8.9", "RTX 4090", 128), ("7.5", "T4", 40))
    )
    assert kernel_card("auto", hopper, jnp.bfloat16) == H100 and kernel_card("xla", hopper, jnp.bfloat16) is None
    assert kernel_card("auto", ada, jnp.bfloat16) == Card("8.9", 128)
    assert kernel_card("portable", hopper, jnp.bfloat16).only_portable
    assert kernel_card("auto", turing, jnp.bfloat16) is kernel_card("auto", hopper, jnp.float32) is None
    assert "this is T4" in obstacle(turing, jnp.bfloat16) and "not float32" in obstacle(hopper, jnp.float32)
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    assert kernel_card("auto", hopper, jnp.bfloat16) is None and "need jax 0.12.1" in obstacle(hopper, jnp.bfloat16)
