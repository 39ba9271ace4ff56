"""Defines the job's typed fields, and reads a job's text."""

from autotune.spec.job import Job
from autotune.spec.search import Budget

__all__ = ["Budget", "Job"]
