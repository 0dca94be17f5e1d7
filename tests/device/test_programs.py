from dataclasses import replace

from jgdn.common.table import Bucket
from jgdn.model.config import SHAPES
from tests.device.shapes import abstract_programs


def test_segments_are_compiled_after_the_programs_whose_kernels_they_share():
    config = replace(SHAPES["0.8B"], layer_types=SHAPES["0.8B"].layer_types[:16])
    buckets = [Bucket(8, 8, False, 1), Bucket(128, 8, True, 1), Bucket(512, 8, True, 1)]
    names = [key[0] for key in abstract_programs(config, buckets, segmented=True)]
    assert names.count("forward") == 3 and names[names.index("segment") :] == ["segment"] * (4 + 2)
