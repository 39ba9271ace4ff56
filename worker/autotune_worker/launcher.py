"""Starts fresh rank processes from a preloaded fork server, watches them, and ends them all."""

import contextlib
import multiprocessing.forkserver
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import psutil

from autotune.facts import Machine
from autotune.protocol import MAX_LOG_CHARS
from autotune.trial import Outcome
from autotune.values import GIB
from autotune_worker import rank as rank_process
from autotune_worker.machine import visible_gpus
from autotune_worker.rank import Raised, Rank

_POLL_S = 0.02
_COMPILE_LIMIT_S = 1800

Cut = Literal["deadline", "compiling", "stopped", "host_memory", "rank_memory"]


@dataclass(frozen=True)
class Order:
    task: str
    """`module:function`, called in each rank with its Rank and the argument."""
    argument: Any = None
    ranks: int = 1
    nodes: int = 1
    node_rank: int = 0
    rendezvous: str | None = None
    attempt: str = ""
    timeout_s: float = 600
    host_limit_gib: float = float("inf")
    rank_limit_gib: float = float("inf")
    """Resident memory of one rank: the cap of a CPU rank."""


@dataclass
class Ending:
    """How the ranks of this node ended."""

    results: list[Any] = field(default_factory=list)
    exit_codes: dict[int, int] = field(default_factory=dict)
    """Of the ranks that died by themselves."""
    cut: Cut | None = None
    seconds: float = 0
    host_gib: float = 0
    log: str = ""


class Launcher:
    """One to a process, used from the main thread: the fork server dies with the thread that started it."""

    def __init__(self, machine: Machine, work_dir: Path | None = None) -> None:
        self.machine = machine
        self.work_dir = work_dir
        self._running: list[Rank] = []
        os.environ.pop("AUTOTUNE_TOKEN", None)
        os.environ.update(
            DS_ACCELERATOR=machine.device,
            CUDA_VISIBLE_DEVICES=",".join(gpu.uuid for gpu in visible_gpus()) if machine.device == "cuda" else "",
            PYTORCH_NVML_BASED_CUDA_CHECK="1",
            PYTHONSAFEPATH="1",
            PYTHONUNBUFFERED="1",
            # Elastic would replace the worker's handlers for SIGINT and SIGTERM.
            TORCHELASTIC_SIGNALS_TO_HANDLE="SIGQUIT",
        )
        # torch looks for ninja on PATH, and this environment may not be activated.
        os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:{Path(sys.executable).parent}"
        os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(_operator_cache(machine)))
        multiprocessing.set_forkserver_preload(["autotune_worker.preload"])
        multiprocessing.forkserver.ensure_running()

    @property
    def compiling(self) -> bool:
        return any(rank.compiling_file.exists() for rank in self._running)

    def run(self, order: Order, should_stop: Callable[[], bool] = lambda: False) -> Ending:
        # Imported here so that torch loads in this process while the fork server loads its own.
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std, start_processes

        with tempfile.TemporaryDirectory(prefix="autotune-", dir=self.work_dir, ignore_cleanup_errors=True) as folder:
            ranks = self._running = self._ranks(order, Path(folder))
            context: Any = start_processes(
                name="trial",
                entrypoint=rank_process.main,
                args={rank.local_index: (order.task, rank, order.argument) for rank in ranks},
                envs={rank.local_index: rank.env for rank in ranks},
                logs_specs=DefaultLogsSpecs(log_dir=folder, redirects=Std.ALL),
                start_method="forkserver",
            )
            # Elastic's own wait() gives one exit code, after a grace period for ranks that ignore SIGTERM.
            processes = context._pc.processes
            ending = Ending()
            try:
                _watch(order, ranks, processes, should_stop, ending)
            finally:
                killing = time.monotonic()
                _kill(processes)
                context.close()
                ending.seconds += time.monotonic() - killing
            ending.log = _read_logs([(context.stdouts[i], context.stderrs[i]) for i in range(len(ranks))])
            return ending

    def _ranks(self, order: Order, folder: Path) -> list[Rank]:
        machine = self.machine
        cuda = machine.device == "cuda"
        foreign = [gpu.used_gib() for gpu in visible_gpus()] if cuda else []
        return [
            Rank(
                index=order.node_rank * order.ranks + local,
                world=order.nodes * order.ranks,
                local_index=local,
                local_world=order.ranks,
                device=machine.device,
                device_index=local // machine.ranks_per_device if cuda else local,
                foreign_gib=foreign[local // machine.ranks_per_device] if cuda else 0,
                ranks_per_device=machine.ranks_per_device,
                threads=machine.threads(order.ranks),
                folder=folder,
                rendezvous=order.rendezvous,
                attempt=order.attempt,
            )
            for local in range(order.ranks)
        ]


def _operator_cache(machine: Machine) -> Path:
    """Autotune's own, so that clearing a stale lock cannot disturb another program's build."""
    builds = "-".join(machine.versions.get(name, "") for name in ("python", "torch", "deepspeed"))
    return Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "autotune", f"{machine.device}-{builds}")


def _failed(result: Any) -> bool:
    return isinstance(result, Raised) or (isinstance(result, Outcome) and result.state not in ("ok", "pruned"))


def _watch(
    order: Order, ranks: list[Rank], processes: Sequence[Any], should_stop: Callable[[], bool], ending: Ending
) -> None:
    results: dict[int, Any] = {}
    compiling_s, last = 0.0, time.monotonic()
    while not (ending.cut or ending.exit_codes or len(results) == len(ranks) or any(map(_failed, results.values()))):
        time.sleep(_POLL_S)
        passed, last = time.monotonic() - last, time.monotonic()
        if any(rank.compiling_file.exists() for rank in ranks):
            compiling_s += passed
        else:
            ending.seconds += passed
        for rank in ranks:
            if rank.local_index not in results and rank.result_file.exists():
                results[rank.local_index] = pickle.loads(rank.result_file.read_bytes())
        if any(isinstance(result, Raised) for result in results.values()):
            # The error may only echo a peer's death; give that death time to show.
            time.sleep(0.2)
        ending.exit_codes = {i: code for i, process in enumerate(processes) if (code := process.exitcode) is not None}
        resident = [_resident_gib(process.pid) for process in processes]
        ending.host_gib = max(ending.host_gib, sum(resident))
        cuts: dict[Cut, bool] = {
            "stopped": should_stop(),
            "rank_memory": max(resident) > order.rank_limit_gib,
            "host_memory": sum(resident) > order.host_limit_gib,
            "deadline": ending.seconds > order.timeout_s,
            "compiling": compiling_s > _COMPILE_LIMIT_S,
        }
        if len(results) < len(ranks):
            ending.cut = next((cut for cut, reached in cuts.items() if reached), None)
    ending.results = [results[i] for i in sorted(results)]


def _resident_gib(pid: int) -> float:
    try:
        return psutil.Process(pid).memory_info().rss / GIB
    except psutil.Error:
        return 0


def _kill(processes: Sequence[Any]) -> None:
    """SIGKILL, since a rank has nothing to save. Its children, such as a compiler, go with it."""
    doomed = []
    for process in processes:
        if process.exitcode in (None, 255):  # 255: the fork server died, and cannot tell
            with contextlib.suppress(psutil.Error):
                doomed += [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for victim in doomed:
        with contextlib.suppress(psutil.Error):
            victim.kill()
    for process in processes:
        process.join(60)


def _read_logs(files: list[tuple[str, str]]) -> str:
    """The end of each rank's output. Ranks with errors come last, so that they are in the log's tail."""
    share = MAX_LOG_CHARS // (2 * len(files)) - 30
    parts = []
    for index, paths in enumerate(files):
        text = ""
        for path in map(Path, paths):
            if path.exists():
                with path.open("rb") as file:
                    file.seek(max(path.stat().st_size - share, 0))
                    text += file.read().decode(errors="replace")
        if text.strip():
            parts.append(f"--- rank {index} ---\n{text.rstrip()}")
    return "\n".join(sorted(parts, key=lambda part: "Traceback" in part))[-MAX_LOG_CHARS:]
