"""Smoke tests of the fuzz targets, because the fuzzer itself is run only manually."""

import pytest
from fuzzing.targets import TARGETS


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_target_accepts_whole_and_truncated_seeds(target):
    assert target.seeds
    for seed in target.seeds:
        target.test_input(seed)
        target.test_input(seed[: len(seed) // 2])
