"""Removes a damaged part of Autotune's own cache of compiled code, which would crash every config that needs it."""

import re
import shutil
from pathlib import Path

from autotune_worker.agent.failures import crash
from autotune_worker.launch.spec import LaunchResult

# What loading a file raises after a full disk, or a killed compiler, has cut it short.
_DAMAGE = re.compile(
    "file too short|ELF|cannot open shared object|cannot read file data|null bytes|SyntaxError|JSONDecodeError"
    "|UnpicklingError|EOFError|module .* has no attribute|undefined symbol"
)


def repair(cache: Path, ended: LaunchResult) -> bool:
    """Return whether the ranks crashed on a file in the cache. Its part is then gone, and will be built again."""
    cause = crash(ended)
    if not (cause and _DAMAGE.search(cause)):
        return False
    named = re.findall(re.escape(f"{cache}/") + r"(\w+)", ended.log.rpartition("Traceback")[2])
    for part in set(named):
        shutil.rmtree(cache / part, ignore_errors=True)
    return bool(named)
