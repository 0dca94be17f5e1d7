"""Engines are shared, since each takes seconds to compile. All are float32, on the XLA path."""

import pytest

import jgdn
from tests.checkpoints import write_checkpoint
from tests.compiling import optimised

# So hot that the noise, which the drafter shares, decides most draws: random weights then accept runs of any length.
HOT = {"temperature": 5.0, "ignore_eos": True}
PLAIN = {"num_speculative_tokens": 0, "max_num_seqs": 1, "enable_prefix_caching": False}


def start(model, **options):
    engine = jgdn.Engine(model, **{"dtype": "float32", "max_num_batched_tokens": 128, "warmup": False, **options})
    assert engine.backend == "xla"
    return engine


start_optimised = optimised()(start)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def solo(tiny):
    """The answers that all others must give: one request at a time, no drafts, no reuse."""
    with start_optimised(tiny, **PLAIN) as engine:
        yield engine


@pytest.fixture(scope="session")
def crowded(tiny):
    """Four requests at a time, with trees of drafts, in pages for 640 tokens."""
    with start_optimised(tiny, max_num_seqs=4, num_gpu_blocks_override=10, warmup=True) as engine:
        assert all(bucket.is_tree for bucket in engine._loop.scheduler.buckets)
        yield engine


@pytest.fixture(scope="session")
def demo():
    with start_optimised("demo", max_num_seqs=1, max_model_len=8704) as engine:
        yield engine


@pytest.fixture(scope="session")
def demo_solo():
    with start_optimised("demo", **PLAIN, max_model_len=8704) as engine:
        yield engine
