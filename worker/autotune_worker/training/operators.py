"""Loads the engines' compiled operators, outside the trial's deadline."""

import fcntl
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autotune_worker.launch.rank import MachineFault, Rank


@contextmanager
def building(what: str, folder: Path, rank: Rank) -> Iterator[None]:
    """For torch to compile in this folder, while the trial's clock stands still."""
    rank.compiling_file.touch()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with (folder.parent / "autotune.lock").open("a") as lock:
            # torch's own lock is a plain file that a killed build leaves behind, and every later load hangs on it.
            # The kernel frees this one with its holder, so while we hold it, torch's can only be stale.
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "lock").unlink(missing_ok=True)
            yield
    except Exception as error:
        raise MachineFault(f"{what} did not compile: {error}") from error
    finally:
        rank.compiling_file.unlink()


def load_operator(builder: Any, rank: Rank) -> None:
    """Compile if need be. DeepSpeed keeps what it has loaded, so its own later call returns at once."""
    what = f"DeepSpeed's {builder.name} operator" + ", which needs libaio-dev," * (builder.name == "async_io")
    with building(what, Path(os.environ["TORCH_EXTENSIONS_DIR"], builder.name), rank):
        builder.load()


def skip_cpu_collectives() -> None:
    """Or DeepSpeed would spend a minute compiling collectives that only inference uses."""
    import deepspeed

    if deepspeed.get_accelerator().device_name() == "cpu":
        deepspeed.ops.__compatible_ops__ = defaultdict(bool)
