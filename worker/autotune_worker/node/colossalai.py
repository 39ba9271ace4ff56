"""Colossal-AI's environment: a folder of older libraries, which its trials find before the worker's own.

So it shares the worker's Python, torch and card, and is ranked beside the other engines on equal terms.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distributions
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

from autotune.errors import BadInput, Failure
from autotune.values import COLOSSALAI_FOLDER

# Without their own requirements, which would replace torch.
PACKAGES = (
    "colossalai==0.5.0",
    "transformers==4.51.3",
    "tokenizers==0.21.4",
    "huggingface-hub==0.36.2",
    "peft==0.13.2",
    "galore-torch==1.0",
    "bitsandbytes==0.50.2",
    "requests",
    "urllib3",
    "charset-normalizer",
)


def _wanted_folder() -> str:
    """Empty if it is turned off."""
    return os.environ.get(COLOSSALAI_FOLDER, str(Path(sys.prefix, "share", "autotune", "colossalai")))


def installed_folder() -> Path | None:
    folder = _wanted_folder()
    return Path(folder).absolute() if folder and Path(folder, "colossalai").is_dir() else None


def installed_versions() -> dict[str, str]:
    if not (folder := installed_folder()):
        return {}
    names = {"colossalai": "colossalai", "transformers": "colossalai's transformers"}
    return {names[each.name]: each.version for each in distributions(path=[str(folder)]) if each.name in names}


def _environment(folder: Path) -> dict[str, str]:
    path = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    # transformers 4 would load these frameworks too, and their threads do not survive a fork.
    return {"PYTHONPATH": path, "USE_TF": "0", "USE_FLAX": "0"}


def install_colossalai() -> None:
    """Install Colossal-AI into a folder of its own. Your other packages stay as they are."""
    if found := installed_folder():
        print(f"Colossal-AI is already in {found}")
        return
    if not _wanted_folder():
        raise BadInput(COLOSSALAI_FOLDER, f"{COLOSSALAI_FOLDER} is empty, which turns Colossal-AI off; unset it")
    folder = Path(_wanted_folder()).absolute()
    try:
        # The finished folder is moved into place, so that a failed install leaves no half of one.
        if folder.exists():
            raise OSError(None, "it exists already")
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=folder.parent))
    except OSError as error:
        problem = f"{folder} cannot take Colossal-AI: {error.strerror}"
        raise BadInput(COLOSSALAI_FOLDER, f"{problem}; set {COLOSSALAI_FOLDER} to a new folder") from None
    steps = {
        "pip failed": ["-m", "pip", "install", "--quiet", "--no-deps", "--target", str(draft), *PACKAGES],
        "it does not load": ["-P", "-W", "ignore", "-c", "import autotune_worker.runners.gemini"],
    }
    try:
        for failure, words in steps.items():
            if subprocess.run([sys.executable, *words], env=os.environ | _environment(draft), check=False).returncode:
                raise Failure(f"Colossal-AI was not installed: {failure}; see above")
        draft.chmod(0o755)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    print(f"Colossal-AI is now in {folder}. Restart any worker that should offer it.")


class Overlay:
    """A second fork server, which has loaded the folder's libraries."""

    def __init__(self, folder: Path, preload: list[str]) -> None:
        self._folder, self._server = folder, forkserver.ForkServer()
        self._server.set_forkserver_preload(preload)

    def start(self) -> None:
        """Begin its imports now, rather than when its first trial is due."""
        with self.in_use():
            self._server.ensure_running()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """multiprocessing knows of one fork server only, and hands each child this process's search path."""
        with (
            patch.object(forkserver, "connect_to_new_process", self._server.connect_to_new_process),
            patch.object(sys, "path", [str(self._folder), *sys.path]),
            patch.dict(os.environ, _environment(self._folder)),
        ):
            yield
