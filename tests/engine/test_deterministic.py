"""Under `deterministic`, nothing else that the engine does changes one bit of a reply."""

import pytest

from tests.checkpoints import BLOCK_SHAPE, TWO_LAYERS, write_checkpoint
from tests.engine.conftest import start
from tests.engine.driver import assert_all_memory_is_back, poisoner
from tests.engine.same_bits import ALONE, cases_alone, differing, differing_when_scored

pytestmark = pytest.mark.slow
CROWDED = {"max_num_seqs": 4, "num_gpu_blocks_override": 12, "max_num_batched_tokens": 128}


def test_float32_has_the_same_bits_with_the_option_and_not_without(tiny, solo, crowded):
    by_load = {"num_speculative_tokens_per_batch_size": [[3, 4, 8]]}
    with start(tiny, deterministic=True, **ALONE) as alone:
        cases = cases_alone(alone, 16)
    with start(tiny, deterministic=True, **CROWDED, **by_load) as engine:
        assert [b.is_tree for b in engine._loop.scheduler.buckets if not b.prefill] == [True, True, False]
        assert not differing(engine, cases, meddle=poisoner(engine))
        assert not differing_when_scored(engine, cases)
        assert_all_memory_is_back(engine)

    usual = cases_alone(solo, len(cases))
    assert differing(crowded, usual)
    for case, want in zip(cases, usual, strict=True):
        assert case.ids == want.ids
        assert [x.logprob for x in case.logprobs] == pytest.approx([x.logprob for x in want.logprobs], abs=1e-3)


@pytest.mark.parametrize(
    ("shape", "options"),
    [({"moe": True}, {"tensor_parallel_size": 4, "kv_cache_dtype": "fp8"}), (BLOCK_SHAPE, {"quantization": "int4"})],
    ids=["experts on four devices", "int4"],
)
def test_bfloat16_has_the_same_bits(tmp_path, shape, options):
    folder = write_checkpoint(tmp_path, **shape | TWO_LAYERS)
    options = options | {"deterministic": True, "dtype": "bfloat16"}
    with start(folder, **ALONE, **options) as alone:
        cases = cases_alone(alone, 12)
    with start(folder, num_scheduler_steps=2, **CROWDED, **options) as engine:
        assert not differing(engine, cases)
