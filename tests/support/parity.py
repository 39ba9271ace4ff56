"""Compares training on real ranks with one plain process."""

import numpy as np
import pytest

from tests.support.ranks import in_ranks, once


@once
def alone(rig, job, model):
    return in_ranks(rig, "train_alone", (job, model, 3), ranks=1)[0]


def assert_trains_the_same(rig, candidates, config, tolerance=1, task="train", exact_at_first=False):
    job, model = candidates.job, candidates.facts.model
    start, norms, expected = alone(rig, job, model)
    assert min(norms) > job.training.gradient_clipping
    for before, found_norms, after in in_ranks(rig, task, (job, model, config, 3), job.hardware.ranks):
        np.testing.assert_equal(before, start)
        assert found_norms == pytest.approx(norms, rel=1e-3 * tolerance)
        if exact_at_first:
            assert found_norms[0] == pytest.approx(norms[0], rel=1e-3)
        for name, weights in expected.items():
            update = np.linalg.norm(weights - start[name])
            assert np.linalg.norm(after[name] - weights) <= 0.01 * tolerance * update, name
