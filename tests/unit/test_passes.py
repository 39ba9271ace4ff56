"""Cutting a step keeps its samples, holds the budget, and gives all ranks equally many passes."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autotune.edits.samples import one_row, padded_rows, samples_of
from autotune.passes import Passes
from autotune.values import IGNORED_LABEL

PADDINGS = st.sampled_from(["keep", "regroup", "remove"])


@st.composite
def steps(draw):
    ranks, per_rank = draw(st.integers(1, 5)), draw(st.integers(1, 12))
    return ranks, draw(st.lists(st.integers(1, 64), min_size=ranks * per_rank, max_size=ranks * per_rank))


@given(steps(), PADDINGS, st.integers(64, 400))
def test_every_sample_runs_once_within_the_budget(step, padding, budget):
    (ranks, lengths), passes = step, Passes(padding, budget)
    plan = passes.plan(lengths, ranks, 1)
    assert sorted(sample for rank in plan for group in rank for sample in group) == list(range(len(lengths)))
    assert len(plan) == ranks and len({len(rank) for rank in plan}) == 1
    sizes = np.array([[passes.positions([lengths[sample] for sample in group]) for group in rank] for rank in plan])
    assert sizes.min() > 0 and sizes.max() <= budget
    assert (sizes[0] == sizes.max(axis=0)).all()


@given(steps(), st.integers(64, 400))
def test_rows_without_padding_differ_by_less_than_one_sample(step, budget):
    ranks, lengths = step
    plan = Passes("remove", budget).plan(lengths, ranks, 1)
    tokens = [sum(lengths[sample] for sample in group) for rank in plan for group in rank]
    assert max(tokens) - min(tokens) <= max(lengths)


def test_a_step_takes_as_few_passes_as_the_budget_allows():
    lengths = [10, 60, 10, 10, 30, 10]
    assert Passes("remove", 130).plan(lengths, 1, 3) == [[[1, 4, 0, 2, 3, 5]]]
    assert Passes("remove", 129).plan(lengths, 1, 3) == [[[1, 5], [4, 0, 2, 3]]]
    assert Passes("regroup", 128).plan(lengths, 1, 3) == [[[1, 4], [0, 2, 3, 5]]]
    assert Passes("regroup").plan(lengths, 1, 3) == [[[1, 4], [0, 2], [3, 5]]]
    assert Passes("remove", 50).plan([80, 20, 20], 1, 1) == [[[0], [1], [2]]]


@st.composite
def samples(draw):
    made = []
    for length in draw(st.lists(st.integers(1, 9), min_size=1, max_size=5)):
        ids, prompt = (
            np.array(draw(st.lists(st.integers(0, 9), min_size=length, max_size=length))),
            draw(st.integers(1, 9)),
        )
        made.append(np.stack([ids, np.where(np.arange(length) < prompt, IGNORED_LABEL, ids)]).astype(np.int32))
    return made


@given(samples())
def test_both_kinds_of_batch_give_their_samples_back(made):
    for batch in (padded_rows(made, 0), one_row(made, 16)):
        assert [sample.tolist() for sample in samples_of(batch)] == [sample.tolist() for sample in made]


IDS = [[5, 6, 7, 8]]
OTHER_LOSSES = {
    "left padding": {"attention_mask": [[0, 1, 1, 1]], "labels": [[IGNORED_LABEL, 6, 7, 8]]},
    "labels on padding": {"attention_mask": [[1, 1, 1, 0]], "labels": IDS},
    "a label across samples": {"position_ids": [[0, 1, 0, 1]], "labels": IDS},
    "packed beside a mask": {
        "position_ids": [[0, 1, 0, 1]],
        "attention_mask": [[1] * 4],
        "labels": [[5, 6, IGNORED_LABEL, 8]],
    },
    "numbered samples": {"attention_mask": [[1, 1, 2, 2]], "labels": IDS},
    "shifted positions": {"position_ids": [[3, 4, 5, 6]], "labels": IDS},
    "a class": {"labels": [1]},
    "a decoder's labels": {"labels": [[1, 2]]},
    "an image": {"labels": IDS, "pixel_values": IDS},
    "no labels": {},
}


@pytest.mark.parametrize("case", OTHER_LOSSES)
def test_a_batch_whose_loss_would_change_is_not_taken_apart(case):
    assert (
        samples_of({name: torch.tensor(rows) for name, rows in {"input_ids": IDS, **OTHER_LOSSES[case]}.items()})
        is None
    )
