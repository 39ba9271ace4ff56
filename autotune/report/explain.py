"""Says why the winner won and what limits it, from the measurements."""

import statistics
from collections.abc import Iterator, Sequence

from autotune.cost.cards import find_card
from autotune.engines.registry import ENGINES
from autotune.knobs import show
from autotune.report.communication import network_cost, where_it_loses
from autotune.report.effects import knob_effects
from autotune.search.candidates import Candidates
from autotune.search.feasibility import Feasibility
from autotune.search.standings import Standing, ties
from autotune.trial import BROKEN, MEMORY_FAILURES, Trial

_RUNNERS_UP = 3
_NORM_FACTOR = 2
_DDP = ("fsdp", 0)


def utilisation(best: Standing, candidates: Candidates) -> float | None:
    """The model's own FLOPs, without recomputation, over the cards' datasheet rate."""
    job, facts = candidates.job, candidates.facts
    card = find_card(facts.machine.name) if facts.machine.device == "cuda" else None
    if not card or not facts.model.traced or not facts.model.plain.sample_flops:
        return None
    length_share = (job.training.typical_seq_len or job.training.seq_len) / job.training.seq_len
    samples_per_s = best.tokens_per_s / job.sample_tokens(facts.model.kind == "encoder_decoder")
    cards = job.hardware.ranks / facts.machine.ranks_per_device
    peak = (card.fp32_tflops if job.precision == "fp32" else card.half_tflops) * 1e12 * cards
    return round(samples_per_s * facts.model.plain.sample_flops * length_share / peak, 4)


def explain(best: Standing, ranked: Sequence[Standing], trials: Sequence[Trial], candidates: Candidates) -> str:
    trial = best.trial
    spread = "" if best.spread is None else f" (spread {best.spread:.1%})"
    steps = sum(len(run.step_s) for run in best.runs)
    lines = [
        f"{best.config.label} is the fastest config that fits: {trial.speed:,.0f} tokens/s{spread}, {trial.fidelity} "
        f"over {steps} whole steps {where(candidates)}. It peaked at "
        f"{best.peak_memory_gib:.2f} GiB of the {candidates.limit_gib:.2f} GiB allowed.",
        " ".join(_time(best, candidates)),
        " ".join(network_cost(trial, candidates)),
        " ".join((*_limits(best, trials, candidates), *_need_for_sharding(best, ranked, candidates))),
        " ".join(knob_effects(best.config, trials)),
        *_runners_up(best, ranked),
        *_cut_off_ddp(best, ranked, trials),
    ]
    if screened := candidates.job.screened and sum(trial.emulated for trial in trials):
        lines.append(f"{screened} trials were emulated, and {len(trials) - screened} took the whole cluster.")
    return "\n".join(filter(None, lines))


def where(candidates: Candidates) -> str:
    hardware, name = candidates.job.hardware, candidates.facts.machine.name
    if hardware.emulated and candidates.links:
        return f"on one {name} playing one of {hardware.ranks} ranks, with {candidates.links.summary}"
    return f"on {hardware.ranks} x {name}"


def _need_for_sharding(best: Standing, ranked: Sequence[Standing], candidates: Candidates) -> Iterator[str]:
    plain = next((each for each in (best, *ranked) if each.config.stage == 0), None)
    if plain is best:
        yield "No sharding is needed."
    elif plain:
        gap = plain.tokens_per_s / best.tokens_per_s - 1
        yield f"No sharding is needed to fit: {plain.config.label} fits too, at {gap:+.1%}."
    elif candidates.job.hardware.ranks == 1:
        yield "One device has nothing to shard across; the stages differ only in how they hold and update the state."


def _cut_off_ddp(best: Standing, ranked: Sequence[Standing], trials: Sequence[Trial]) -> Iterator[str]:
    """People ask how plain DDP did, and a pruned trial is in no ranking."""
    if any(each.config.family == _DDP for each in (best, *ranked)):
        return
    if runs := [trial for trial in trials if trial.config.family == _DDP and trial.state == "pruned"]:
        run = max(runs, key=lambda trial: trial.speed)
        gap, why = run.speed / best.tokens_per_s - 1, where_it_loses(best.trial, run)
        yield f"Cut off: {run.config.label}, {gap:+.1%} ({run.fidelity}, trial {run.number}){why}."


def _time(best: Standing, candidates: Candidates) -> Iterator[str]:
    if split := best.trial.split:
        total = split.forward_s + split.backward_s + split.optimizer_s
        yield (
            f"A step takes {total:.3g} s: forward {split.forward_s / total:.0%}, backward "
            f"{split.backward_s / total:.0%}, optimizer {split.optimizer_s / total:.0%}."
        )
        if split.optimizer_s > 0.25 * total:
            yield "The update is a large share; a larger global batch would spread it."
    if share := utilisation(best, candidates):
        yield f"Model FLOPs utilisation is {share:.0%}."
    if length := candidates.job.training.typical_seq_len:
        yield f"It was timed at length {length}, and its fit was proved at {candidates.job.training.seq_len}."


def _limits(best: Standing, trials: Sequence[Trial], candidates: Candidates) -> Iterator[str]:
    """What became of each obvious way to go faster."""
    config, space = best.config, candidates.space
    larger = next((size for size in space.accumulations if size > config.micro_batch), None)
    moves: dict[str, dict[str, int]] = {}
    if larger:
        moves[f"A micro-batch of {larger}"] = {"micro_batch": larger}
    elif config.grad_accum == 1:
        yield "The micro-batch is as large as the global batch allows."
    if config.activation_checkpointing and False in space.checkpointing:
        moves["Without checkpointing it"] = {"activation_checkpointing": False}
    if config.offload_optimizer and (False, False) in space.offloads[config.family]:
        moves["Without offload it"] = {"offload_optimizer": False, "offload_param": False}
    feasibility = Feasibility(candidates, trials)
    for words, change in moves.items():
        other = candidates[space.make(config.family, config.knobs | change)]
        run = next(
            (trial for trial in reversed(trials) if trial.config == other.config and trial.purpose != "baseline"), None
        )
        if run and run.state in MEMORY_FAILURES:
            yield f"{words} ran out of memory (trial {run.number})."
        elif run and run.tokens_per_s:
            yield f"{words} gave {run.speed / best.tokens_per_s - 1:+.1%} ({run.fidelity}, trial {run.number})."
        elif feasibility.chance(other) < 0.5:
            needed = feasibility.allocated_gib(other) + other.memory.outside_gib
            yield f"{words} would need an estimated {needed:.1f} GiB before fragmentation, so memory is the limit."


def _runners_up(best: Standing, ranked: Sequence[Standing]) -> Iterator[str]:
    """The best config of each other engine and stage, or where there is none, of the same one."""
    others = [each for each in ranked if each is not best]
    family_bests = {each.config.family: each for each in reversed(others) if each.config.family != best.config.family}
    shown = [each for each in others if each in family_bests.values() or each is others[0]]
    for other in (shown if family_bests else others)[:_RUNNERS_UP]:
        name = other.config.label
        if name == best.config.label:
            changed = sorted(other.config.knobs.items() - best.config.knobs.items())
            name = f"the same with {', '.join(f'{knob}={show(value)}' for knob, value in changed)}"
        gap = other.tokens_per_s / best.tokens_per_s - 1
        if ties(other, best) and ties(best, other) and other.trial.fidelity != "estimated":
            why = "; a tie" + ", settled for the config with more memory to spare" * (gap > 0)
        else:
            why = where_it_loses(best.trial, other.trial) if gap < -0.01 else ""
        yield f"Runner-up: {name}, {gap:+.1%} ({other.trial.fidelity}, trial {other.trial.number}){why}."


def warnings(best: Standing | None, trials: Sequence[Trial], candidates: Candidates) -> Iterator[str]:
    norms = {trial.number: trial.grad_norm for trial in trials if trial.grad_norm}
    usual = statistics.median(norms.values()) if len(norms) > 2 else None
    for number, norm in norms.items():
        if usual and not usual / _NORM_FACTOR < norm < usual * _NORM_FACTOR:
            yield f"Trial {number}'s gradient norm is {norm:.3g}, far from the others' {usual:.3g}; check its training."
    for trial in trials:
        if trial.state in BROKEN:
            yield f"Trial {trial.number} ({trial.config.label}) ended as {trial.state}: {trial.reason}"
    if len(drivers := {trial.driver or "unknown" for trial in trials if trial.tokens_per_s}) > 1:
        yield f"The trials ran under different GPU drivers ({', '.join(sorted(drivers))}), which can change speed."
    yield from best.trial.notes if best else ()
    if candidates.job.hardware.emulated:
        yield "Emulation sees no stragglers, congestion or other card's speed, and its loss means nothing."
    if best and not best.reruns and best.trial.purpose != "baseline":
        yield "The best config has not been re-run, so its lead may be noise."
    if best and (best.spread or 0) > 0.05:
        yield f"The best config's steps vary by {best.spread:.0%}; smaller differences between configs are noise."
    if best and best.config.engine == "fsdp" and best.config.stage and candidates.job.hardware.device == "cpu":
        yield "Trainer runs FSDP only on GPUs. On CPU ranks, call fully_shard yourself or use ds_config.json."
    if best and not ENGINES[best.config.engine].has_trainer:
        yield "Trainer cannot run Gemini. It needs launch.python in a loop of your own, and Colossal-AI's libraries."
    if not candidates.facts.model.traced:
        yield "This model cannot be traced, so its memory estimates are those of a typical transformer."
