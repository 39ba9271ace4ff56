"""`autotune run`: the whole job on this machine."""

import fcntl
import shutil
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from autotune.cli import display
from autotune.client import Client, Unreachable
from autotune.command import INTERRUPTED
from autotune.errors import BadInput, Failure
from autotune.files import is_writable_folder
from autotune.jobs.loading import JobFile, ask_worker, load_inputs
from autotune.jobs.parse import parse_job
from autotune.local.outputs import FILE_NAMES, write_outputs
from autotune.local.service import LocalService, local_service
from autotune.protocol import MAX_PAGE, JobStatus, Registration
from autotune.result import Result
from autotune.spec import Budget, Job
from autotune.values import Device

STATE_FOLDER = ".autotune"
_REFUSING_S, _STALLED_S = 10, 120


Out = Annotated[Path, typer.Option(help="The folder for the result. Run again with it to resume.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Discard the trials already in that folder.")]


@dataclass(frozen=True)
class Local:
    """A job that this machine can run."""

    data: dict[str, Any]
    inputs: tuple[Path, ...]
    default_device: Device
    ranks_per_device: int

    def parsed(self, data: dict[str, Any]) -> Job:
        return parse_job(data, self.default_device).on_default_device(self.default_device)


def run(
    job_file: JobFile,
    out: Out = Path("out"),
    fresh: Fresh = False,
    ranks_per_device: Annotated[
        int, typer.Option(min=1, max=16, help="Let ranks share a device, to try multi-rank configs. Times mean little.")
    ] = 1,
) -> None:
    """Run a job on this machine, and write its result and config files."""
    local = prepare(job_file, ranks_per_device)
    with serving(local, out, FILE_NAMES, fresh) as service:
        result = run_to_folder(service, local, local.data, out)
    if not result:
        raise typer.Exit(INTERRUPTED)
    display.show_result(result, own_loop="factory" in local.data["model"])
    display.say(f"Wrote {', '.join(_written(result))} to {out}")
    raise typer.Exit(display.exit_status(result))


def prepare(job_file: Path, ranks_per_device: int, *, any_size: bool = False) -> Local:
    machines = {name: Registration(**each) for name, each in ask_worker("machines", ranks_per_device).items()}
    default_device = next(iter(machines.values())).machine.device
    data, inputs = load_inputs(job_file, default_device)
    local = Local(data, tuple(inputs), default_device, ranks_per_device)
    job = local.parsed(local.data)
    if any_size:
        job = job.changed("hardware", nodes=1, devices_per_node=1)
    _check_machine(job, machines.get(job.hardware.device) or machines[default_device])
    return local


@contextmanager
def serving(local: Local, out: Path, outputs: Sequence[str], fresh: bool) -> Iterator[LocalService]:
    """`outputs` names the files under `out` that will be written."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    job = local.parsed(local.data)
    with (
        _state_folder(out, outputs, local.inputs, fresh) as state,
        local_service(state, job.hardware.device, local.default_device, local.ranks_per_device, job) as service,
    ):
        try:
            yield service
        except Unreachable:
            # If the server has died, its own words say more.
            time.sleep(0.5)
            service.check()
            raise


def _check_machine(job: Job, here: Registration) -> None:
    if job.hardware.needed[0] > 1:
        raise BadInput(
            "hardware.nodes",
            f"hardware.nodes is {job.hardware.nodes}, but `autotune run` has one; "
            "add hardware.emulate, or submit it to a server",
        )
    if (path := job.hardware.nvme_path) and not is_writable_folder(Path(path)):
        raise BadInput(
            "hardware.nvme_path", f"hardware.nvme_path is {path}, which is not a folder that you can write to"
        )
    if mismatch := here.model_copy(update={"name": "this machine", "allows_code": True, "nvme_paths": ("/",)}).mismatch(
        job
    ):
        raise mismatch


@contextmanager
def _state_folder(out: Path, outputs: Sequence[str], inputs: Sequence[Path], fresh: bool) -> Iterator[Path]:
    state = out / STATE_FOLDER
    for path in (out / name for name in outputs):
        if path.exists() and (any(map(path.samefile, inputs)) or not state.is_dir()):
            raise BadInput("--out", f"{path} is not Autotune's own output, and would be overwritten; use another --out")
    try:
        out.mkdir(parents=True, exist_ok=True)
        state.mkdir(mode=0o700, exist_ok=True)
        lock = (state / "run.lock").open("a")
    except OSError as error:
        raise BadInput("--out", f"--out is {out}, which cannot be used as a folder: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput("--out", f"another `autotune run` is using {out}; wait, or use another --out") from None
        if fresh:
            shutil.rmtree(state / "data", ignore_errors=True)
            for name in outputs:
                (out / name).unlink(missing_ok=True)
        (state / "data").mkdir(exist_ok=True)
        yield state / "data"


class _Watch:
    """Gives up when the only worker will not run the job, since no other is coming."""

    def __init__(self, service: LocalService, out: Path) -> None:
        self.service, self.out = service, out
        self.began = self.working_at = time.time()

    def __call__(self, status: JobStatus) -> None:
        self.service.check()
        # A worker last seen before this run began is an earlier run's.
        worker = next((each for each in self.service.client.workers() if each.last_seen_at > self.began), None)
        if not worker or worker.state == "running":
            self.working_at = time.time()
        elif time.time() > self.working_at + (_REFUSING_S if status.waiting_for else _STALLED_S):
            begun_on = self.service.client.result(status.id).environment
            if begun_on and begun_on.pool != worker.pool:
                problem = f"{self.out} was begun with another card, other library versions or other settings"
                raise BadInput("--out", f"{problem}; add --fresh to discard its trials, or use another --out")
            cause = worker.note or status.waiting_for or f"see the logs in {self.service.folder}"
            raise Failure(f"this machine cannot run trials: {cause}. Run again to resume")


def run_to_folder(
    service: LocalService, local: Local, data: dict[str, Any], out: Path, name: str | None = None
) -> Result | None:
    """None if it was interrupted. `name` tells this job from others that the service holds."""
    client = service.client
    job_id = _submit_or_resume(client, data, local.parsed(data), out, name)
    display.say(f"Watch it live: {service.watch_link(job_id)}", error=True)
    try:
        display.follow(client, job_id, _Watch(service, out))
    except KeyboardInterrupt:
        service.stop("worker")
        write_outputs(client, job_id, out)
        display.say(f"Interrupted. The result so far is in {out}; the same command resumes.", error=True)
        return None
    result = write_outputs(client, job_id, out)
    for stale in set(FILE_NAMES) - set(_written(result)):
        (out / stale).unlink(missing_ok=True)
    return result


def _written(result: Result) -> list[str]:
    launches = result.launch_by_engine.values()
    return ["result.json", "report.html", *(name for launch in launches for name in launch.files or (launch.file,))]


def _submit_or_resume(client: Client, data: dict[str, Any], job: Job, out: Path, name: str | None) -> str:
    listed = [each for each in client.jobs(limit=MAX_PAGE) if not name or each.name.split() == name.split()]
    earlier = client.job(listed[0].id) if listed else None
    # A job that was refused has no trials to lose.
    if not earlier or (earlier.error and earlier.error.kind == "bad_input"):
        return client.submit(data).id
    before, now = _flat(earlier.job.model_dump()), _flat(job.model_dump())
    changed = {path for path in before.keys() | now.keys() if before.get(path) != now.get(path)}
    if beyond := sorted(changed - {f"search.{name}" for name in Budget.model_fields}):
        raise BadInput(
            beyond[0],
            f"{out} holds the trials of a job that differs in {', '.join(beyond[:5])}; "
            "add --fresh to discard them, or use another --out",
        )
    if changed or (earlier.error and earlier.error.kind != "trials"):
        budget = {path.removeprefix("search."): now[path] for path in changed}
        client.resume(earlier.id, Budget(**budget))
    display.say(f"Resuming job {earlier.id} in {out}.", error=True)
    return earlier.id


def _flat(value: Any, path: str = "") -> dict[str, Any]:
    if not isinstance(value, dict):
        return {path[1:]: value}
    return {name: leaf for key, item in value.items() for name, leaf in _flat(item, f"{path}.{key}").items()}
