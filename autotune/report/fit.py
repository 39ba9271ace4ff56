"""Reviews a file against a job: the batch equation, what the job contradicts, and whether the config would fit."""

from collections.abc import Callable, Iterator

from autotune.configs.findings import Finding, Level, Review, finding
from autotune.configs.paths import Data
from autotune.cost.memory import estimate, fits, host_limit_gib, limit_gib
from autotune.engines.deepspeed.keys import MICRO, TOTAL
from autotune.errors import BadInput
from autotune.facts import Facts
from autotune.knobs import Config
from autotune.spec.batch import accumulations
from autotune.spec.job import Baseline, Job, Listed
from autotune.trainers.baseline import adopt_baseline, baseline_config
from autotune.trainers.batch import Unresolved
from autotune.trainers.reading import read, review

_OUTSIDE = ("micro_batch", "grad_accum", "activation_checkpointing")
_KEYS = {
    "training.global_batch": TOTAL,
    "baseline.config.micro_batch": MICRO,
    "training.gradient_clipping": "gradient_clipping",
    "training.optimizer": "optimizer.type",
}


def review_for_job(text: str, source: str, job: Job, outside: Data, facts_for: Callable[[Job], Facts | None]) -> Review:
    """Review the file as if it were the job's baseline. `outside` is that baseline's `config`."""
    found = review(text, source)
    if found.errors:
        return found
    outside = {knob: value for knob, value in outside.items() if knob in _OUTSIDE}
    return found.with_findings(*_findings(text, source, job.changed("search", space=Listed()), outside, facts_for))


def _findings(
    text: str, source: str, job: Job, outside: Data, facts_for: Callable[[Job], Facts | None]
) -> Iterator[Finding]:
    def adopted(knobs: Data) -> Job:
        baseline = Baseline.model_construct(file=source, text=text, config=knobs)
        return adopt_baseline(job.model_copy(update={"baseline": baseline}))

    ranks = read(text, source).settings.ranks
    if ranks not in (None, job.hardware.ranks):
        yield finding("warning", "num_processes", f"is {ranks}, but the job has {job.hardware.ranks} ranks; use that")
    checkpointing = {knob: value for knob, value in outside.items() if knob == "activation_checkpointing"}
    try:
        # The file's own batch numbers come first, then the job's baseline.config, then the smallest micro-batch.
        try:
            candidate, open_batch = adopted(checkpointing), False
        except Unresolved:
            open_batch = outside.keys() <= checkpointing.keys()
            candidate = adopted(outside | {"micro_batch": min(accumulations(job))} if open_batch else outside)
    except BadInput as error:
        if error.field == "baseline.file":
            yield Finding(level="advice", key="", message=f"Its memory was not estimated: {error}")
        else:
            yield Finding(
                level="error", key=_KEYS.get(error.field, ""), message=str(error).replace("baseline's", "file's")
            )
        return
    if not (facts := facts_for(candidate)):
        yield Finding(level="advice", key="", message="Its memory was not estimated, since the job is not yet probed")
        return
    config = baseline_config(candidate, facts.model)
    assert config
    yield _fit(config, candidate, facts, open_batch=open_batch)


def _largest(config: Config, job: Job, facts: Facts) -> int | None:
    """Return the largest micro-batch that fits, with the other knobs as they are."""
    for micro, steps in reversed(accumulations(job.changed("search", space=Listed())).items()):
        sized = config.model_copy(update={"micro_batch": micro, "grad_accum": steps})
        if fits(estimate(sized, job, facts), job, facts.machine):
            return micro
    return None


def _with_fused_loss(config: Config, job: Job, facts: Facts) -> str | None:
    """Return advice to fuse the loss, if that makes the config fit. No sharding shrinks the logits."""
    supports = facts.model.switches
    if supports.liger_loss:
        loss, how = "liger", "--use_liger_kernel"
    elif supports.chunked_loss:
        loss, how = "chunked", "autotune.apply, with search.edits"
    else:
        return None
    for checkpointing in (config.activation_checkpointing, bool(facts.model.checkpointed)):
        fused = config.model_copy(update={"fused_loss": loss, "activation_checkpointing": checkpointing})
        if largest := _largest(fused, job, facts):
            also = " and turn on activation checkpointing" * (checkpointing and not config.activation_checkpointing)
            return f"fuse the loss ({how}){also}, with a micro-batch of up to {largest}"
    return None


def _fit(config: Config, job: Job, facts: Facts, *, open_batch: bool) -> Finding:
    machine, memory, largest = facts.machine, estimate(config, job, facts), _largest(config, job, facts)
    needs = (
        f"{config.label} needs an estimated {memory.peak_memory_gib:.1f} GiB on each of {job.hardware.ranks} x "
        f"{machine.name}, against a limit of {limit_gib(job, machine):.1f}"
    )
    if memory.host_memory_gib > (host := host_limit_gib(job, machine)):
        needs += f", and {memory.host_memory_gib:.0f} GiB of host memory, against {host:.0f}"
    if fits(memory, job, machine):
        more = f"; a micro-batch of up to {largest} fits" * (open_batch or (largest or 0) > config.micro_batch)
        return Finding(level="advice", key=MICRO if more else "", message=f"It should fit: {needs}{more}")
    checkpointed = config.model_copy(update={"activation_checkpointing": True})
    if largest:
        fix = f"use a micro-batch of {largest}"
    elif facts.model.checkpointed and (largest := _largest(checkpointed, job, facts)):
        fix = f"turn on activation checkpointing, with a micro-batch of up to {largest}"
    elif fused := _with_fused_loss(config, job, facts):
        fix = fused
    else:
        fix = "shard or offload more; `autotune estimate` lists what fits"
    level: Level = "warning" if fits(memory, job.changed("search", headroom=0), machine) else "error"
    verdict = "It leaves too little headroom" if level == "warning" else "It should not fit"
    return Finding(level=level, key=MICRO if largest else "", message=f"{verdict}: {needs}; {fix}")
