"""Watches one spec's rank processes until they have ended, or must be ended."""

import contextlib
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil

from autotune.trial import Outcome
from autotune.values import GIB
from autotune_worker.launch.rank import Raised, Rank
from autotune_worker.launch.spec import Cut, LaunchResult, LaunchSpec

_COMPILE_LIMIT_S = 1800
# The share of what was free at the start that the node must keep.
_NODE_FLOOR = 0.03


def _failed(result: Any) -> bool:
    return isinstance(result, Raised) or (isinstance(result, Outcome) and result.state not in ("ok", "pruned"))


class Monitor:
    def __init__(self, spec: LaunchSpec, ranks: list[Rank], processes: Sequence[Any]) -> None:
        self.spec, self.ranks, self.processes = spec, ranks, processes
        self.ended = LaunchResult()
        self._results: dict[int, Any] = {}
        self._compiling_s, self._last = 0.0, time.monotonic()
        self._node_free_gib = _node_free_gib()
        self.killed = False

    @property
    def compiling(self) -> bool:
        return any(rank.compiling_file.exists() for rank in self.ranks)

    def over(self, should_stop: Callable[[], bool]) -> bool:
        """Take one look at the ranks, and return whether they have ended or must be ended."""
        spec, ended, results = self.spec, self.ended, self._results
        passed, self._last = time.monotonic() - self._last, time.monotonic()
        if self.compiling:
            self._compiling_s += passed
        else:
            ended.seconds += passed
        for index, rank in enumerate(self.ranks):
            if index not in results and rank.result_file.exists():
                results[index] = pickle.loads(rank.result_file.read_bytes())
        ended.results = [results[i] for i in sorted(results)]
        if any(isinstance(result, Raised) for result in ended.results):
            # The error may only echo a peer's death; give that death time to show.
            time.sleep(0.2)
        ended.exit_codes = {i: code for i, each in enumerate(self.processes) if (code := each.exitcode) is not None}
        resident = [_resident_gib(process.pid) for process in self.processes]
        ended.host_gib = max(ended.host_gib, sum(resident))
        # Other programs grow too, and a script's data loaders are not among the ranks.
        node_short = _node_free_gib() < _NODE_FLOOR * self._node_free_gib
        cuts: dict[Cut, bool] = {
            "stopped": should_stop(),
            "rank_memory": max(resident) > spec.rank_limit_gib,
            "host_memory": sum(resident) > spec.host_limit_gib,
            "node_memory": node_short and sum(resident) > self._node_free_gib / 2,
            "node_taken": node_short,
            "deadline": ended.seconds > spec.timeout_s,
            "compiling": self._compiling_s > _COMPILE_LIMIT_S,
        }
        if len(results) == len(self.ranks):
            return True
        ended.cut = next((cut for cut, reached in cuts.items() if reached), None)
        return bool(ended.cut or ended.exit_codes or any(map(_failed, ended.results)))

    def kill(self) -> None:
        """Send SIGKILL, since a rank has nothing to save. Its children, such as a compiler, go with it."""
        if self.killed:
            return
        self.killed, started, doomed = True, time.monotonic(), []
        for process in self.processes:
            if process.exitcode in (None, 255):  # 255: the fork server died, and cannot tell
                with contextlib.suppress(psutil.Error):
                    doomed += [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        for victim in doomed:
            with contextlib.suppress(psutil.Error):
                victim.kill()
        for process in self.processes:
            process.join(60)
        self.ended.seconds += time.monotonic() - started


def _node_free_gib() -> float:
    return psutil.virtual_memory().available / GIB


def _resident_gib(pid: int) -> float:
    try:
        return psutil.Process(pid).memory_info().rss / GIB
    except psutil.Error:
        return 0
