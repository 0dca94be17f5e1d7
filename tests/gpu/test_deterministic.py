"""`deterministic` on the kernels, at the published widths."""

import pytest

import jgdn
from tests.engine.same_bits import ALONE, cases_alone, differing, differing_when_scored

OPTIONS = {"kernels": "pallas", "gpu_memory_utilization": 0.2, "warmup": False}
CROWDED = {"max_num_seqs": 8, "num_gpu_blocks_override": 32, "num_scheduler_steps": 3}


@pytest.mark.parametrize("kernels", ["pallas", "portable"])
@pytest.mark.parametrize("weights", [None, "fp8", "int4"])
@pytest.mark.parametrize("shape", ["27B", "35B-A3B"])
def test_no_bit_depends_on_the_traffic(make_reference, shape, weights, kernels):
    folder = make_reference(shape, False).folder
    options = OPTIONS | {"kernels": kernels, "quantization": weights, "deterministic": True}
    with jgdn.Engine(folder, **options, **ALONE) as alone:
        cases = cases_alone(alone, 200)
    for drafts, tokens in [(0, 1024), (3, 256), (8, 1024)]:
        sizes = {"num_speculative_tokens": drafts, "max_num_batched_tokens": tokens}
        with jgdn.Engine(folder, **options, **CROWDED, **sizes) as engine:
            assert not differing(engine, cases)
            assert not differing_when_scored(engine, cases)
            assert engine.backend == "pallas"


def test_without_the_option_some_do(make_reference):
    folder = make_reference("27B", False).folder
    with jgdn.Engine(folder, **OPTIONS, **ALONE) as alone:
        cases = cases_alone(alone, 50)
    with jgdn.Engine(folder, **OPTIONS, **CROWDED) as engine:
        assert differing(engine, cases)
