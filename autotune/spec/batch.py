"""Finds the micro-batches that can make up a job's global batch."""

from functools import cache

from autotune.spec.job import Job

_MAX_MICRO_BATCH = 2**14


@cache
def _accumulations(low: int, high: int, ranks: int, listed: tuple[int, ...]) -> dict[int, int]:
    most = high // ranks
    # The deepest accumulation that the range allows spreads the optimizer's cost furthest.
    valid = {
        micro: most // micro
        for micro in sorted(listed) or range(1, min(most, _MAX_MICRO_BATCH) + 1)
        if micro * (most // micro) * ranks >= low
    }
    if listed or low == high:
        return valid
    # A range admits nearly every size. Sizes of three significant bits are at most a quarter apart.
    round_sizes = {micro for micro in valid if micro % (1 << max(micro.bit_length() - 3, 0)) == 0}
    return {micro: steps for micro, steps in valid.items() if micro in round_sizes or micro == max(valid)}


def accumulations(job: Job) -> dict[int, int]:
    """Return each micro-batch that can hold the global batch, smallest first, with its accumulation."""
    return _accumulations(*job.training.batch_bounds, job.dims().data_parallel, job.search.space.values("micro_batch"))
