"""Probes a job whose model lies on a stand-in for the hub."""

from autotune_worker import tasks
from tests.support.hub import hub_answering


def probe(rank, argument):
    job, status = argument
    with hub_answering([status], rank.folder / "hub"):
        return tasks.probe(rank, job)
