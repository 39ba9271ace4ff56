"""What a test may need of the machine."""

import importlib.metadata
import os
import shutil
import subprocess
from pathlib import Path

import pytest


def unavailable(what):
    """CI provides everything but a GPU, so nothing may skip there."""
    if os.environ.get("AUTOTUNE_TEST_EVERYTHING"):
        pytest.fail(what)
    pytest.skip(what)


def as_root(*words):
    if os.geteuid() or not shutil.which(words[0]) or subprocess.run(words, capture_output=True).returncode:
        unavailable(f"this needs root and {words[0]}")


def has_libaio():
    return Path("/usr/include/libaio.h").exists()


def need_package(name):
    if name and not list(importlib.metadata.distributions(name=name)):
        unavailable(f"{name} is not installed")
