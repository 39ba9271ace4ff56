"""Defines the job's typed fields, and reads a job's text."""

import pkgutil
from typing import Any

from autotune.spec.job import BatchRange, Budget, Job
from autotune.spec.text import read_document

__all__ = ["BatchRange", "Budget", "Job", "read_document"]


def __getattr__(name: str) -> Any:
    """Keep `parse_job` at its released path. It checks a job against the engines, so it lives above them."""
    if name == "parse_job":
        return pkgutil.resolve_name("autotune.jobs.parse:parse_job")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
