"""The job: its typed fields, and reading it from a file or from JSON."""

from autotune.spec.job import BatchRange, Budget, Job
from autotune.spec.parse import parse_job
from autotune.spec.text import read_document

__all__ = ["BatchRange", "Budget", "Job", "parse_job", "read_document"]
