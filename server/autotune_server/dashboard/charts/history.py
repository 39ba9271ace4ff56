"""Draws charts over time: the best so far, and what each worker ran."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from typing import Any

from autotune.result import Result
from autotune.trial import Trial
from autotune_server.dashboard.charts.marks import Figure, as_text, colour, key, points, speed_axis, symbol
from autotune_server.dashboard.formats import words

Lane = tuple[str, int]
"""A lane is a worker's name, and a row under it."""

# A pattern as well as a colour.
_LOOKS = {
    "ok": ("--c0", ""),
    "pruned": ("--edge", "."),
    "out_of_memory": ("--bad", "x"),
    "host_out_of_memory": ("--bad", "+"),
    "crashed": ("--c3", "/"),
    "timeout": ("--c2", "\\"),
    "diverged": ("--c5", "-"),
}


@dataclass(frozen=True)
class _Clock:
    """Counts from the first trial's start, in a unit that suits the job's length."""

    start: float
    unit_s: int
    unit: str

    @classmethod
    def of(cls, trials: Sequence[Trial]) -> "_Clock":
        ended = [(trial.finished_at, trial.seconds or 0) for trial in trials if trial.finished_at]
        start = min(end - seconds for end, seconds in ended)
        span = max(end for end, _ in ended) - start
        return cls(start, *((1, "Seconds") if span < 240 else (60, "Minutes") if span < 14400 else (3600, "Hours")))

    def end_of(self, trial: Trial) -> float:
        return round(((trial.finished_at or self.start) - self.start) / self.unit_s, 5)

    @property
    def axis(self) -> dict[str, Any]:
        return {"title": {"text": f"{self.unit} since the first trial began"}, "rangemode": "tozero"}


def best_so_far(result: Result) -> Figure | None:
    timed = sorted((t for t in result.trials if t.tokens_per_s and t.finished_at), key=lambda t: t.finished_at or 0)
    if not timed:
        return None
    clock = _Clock.of(result.trials)
    data: list[dict[str, Any]] = []
    # An estimated figure is never a record, and an emulated one is no rival to a measured one.
    for fidelity, line in {"measured": {"color": "--text"}, "emulated": {"color": "--emulated", "dash": "dot"}}.items():
        if whole := [trial for trial in timed if trial.state == "ok" and trial.fidelity == fidelity]:
            records = list(accumulate((trial.speed for trial in whole), max))
            steps = {"x": [*map(clock.end_of, whole), clock.end_of(timed[-1])], "y": [*records, records[-1]]}
            look = {"mode": "lines", "line": line | {"shape": "hv", "width": 1.5}, "hoverinfo": "skip"}
            data.append({"name": f"best so far, {fidelity}", **steps, **look})
    size = 9 if len(timed) < 200 else 5
    marker = {"color": [colour(t) for t in timed], "symbol": [symbol(t) for t in timed], "size": size}
    place = {"x": [clock.end_of(trial) for trial in timed], "y": [trial.speed for trial in timed]}
    data += [points(timed, marker=marker | {"line": {"width": 0}}, showlegend=False, **place), *key(timed)]
    if (baseline := result.baseline) and baseline.tokens_per_s:
        level = {"x": [0, clock.end_of(timed[-1])], "y": [baseline.speed] * 2, "mode": "lines", "hoverinfo": "skip"}
        data.append({"name": "baseline", "line": {"color": "--edge", "dash": "dash", "width": 1.5}, **level})
    layout = {"xaxis": clock.axis, "yaxis": speed_axis(timed)}
    return {"data": data, "layout": layout, "caption": "Each mark is a trial at its end, coloured by engine and stage."}


def lanes(trials: Sequence[Trial], nodes: int) -> Iterator[tuple[Lane, Trial]]:
    """A trial on several nodes is in the lane of each. Emulated trials that ran side by side get a lane each."""
    free_at: dict[Lane, float] = {}
    spans = [
        (t.finished_at - t.seconds, t.finished_at, t.worker, t)
        for t in trials
        if t.worker and t.finished_at and t.seconds
    ]
    for start, end, worker, trial in sorted(spans, key=lambda span: span[0]):
        if trial.emulated:
            lane = next((worker, index) for index in count() if free_at.get((worker, index), 0) < (start + end) / 2)
            free_at[lane] = end
            yield lane, trial
        else:
            yield from (((name, 0), trial) for name in worker.split(", ", nodes - 1))


def timeline(result: Result) -> Figure | None:
    by_state: dict[str, list[tuple[Lane, Trial]]] = defaultdict(list)
    for lane, trial in lanes(result.trials, result.environment.nodes if result.environment else 1):
        by_state[trial.state].append((lane, trial))
    if not by_state:
        return None
    clock = _Clock.of(result.trials)
    rows = {lane: row for row, lane in enumerate(sorted({lane for runs in by_state.values() for lane, _ in runs}))}
    data = []
    for state, runs in by_state.items():
        trials = [trial for _, trial in runs]
        lengths = [(trial.seconds or 0) / clock.unit_s for trial in trials]
        fill, pattern = _LOOKS.get(state, ("--edge", "|"))
        edge = {"color": "--card", "width": 1 if len(result.trials) < 200 * len(rows) else 0}
        bars = {
            "base": [clock.end_of(trial) - length for trial, length in zip(trials, lengths, strict=True)],
            "x": lengths,
            "y": [rows[lane] for lane, _ in runs],
            "marker": {"color": fill, "pattern": {"shape": pattern, "size": 6, "solidity": 0.5}, "line": edge},
        }
        data.append(points(trials, type="bar", orientation="h", width=0.7, name=words(state), **bars))
    names = ["" if index else as_text(name if len(name) <= 24 else f"{name[:11]}…{name[-12:]}") for name, index in rows]
    rows_axis = {"tickvals": list(rows.values()), "ticktext": names, "autorange": "reversed", "showgrid": False}
    return {
        "data": data,
        "layout": {"barmode": "overlay", "xaxis": clock.axis, "yaxis": rows_axis | {"fixedrange": True}},
        "height": 130 + 26 * len(rows),
        "caption": "Each bar is a finished trial. Gaps are queueing, compiling, pauses and other jobs.",
    }
