"""Finds the processes that a test has started."""

import psutil

from benchmarks.service import wait_until


def gone(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, processes))


def ranks_of(worker, count=2):
    """The fork server's children, once a trial has started them."""

    def find():
        try:
            ranks = [rank for child in psutil.Process(worker.pid).children() for rank in child.children()]
            return ranks if len(ranks) == count and all(rank.name() == "autotune-trial" for rank in ranks) else None
        except (psutil.Error, ProcessLookupError):
            return None

    return wait_until(find, 120)
