"""Runs the server's background process, which reaps dead leases and plans every job that has changed.

Planning is pure Python. In a thread it would hold up every request; in a process it uses another core.
"""

import contextlib
import logging
import multiprocessing
import os
import select as io
import signal
import time

from sqlalchemy import select

from autotune.processes import die_with_parent
from autotune.protocol import ENDED
from autotune_server.db.database import Database
from autotune_server.db.tables import JobRow
from autotune_server.planner.planning import STORAGE_ERRORS, Planning
from autotune_server.queue import leases
from autotune_server.settings import Settings

log = logging.getLogger(__name__)

_TICK_S = 0.5
# After an upgrade every ended job waits to have its result stored, and must not hold up those that run.
_LIVE_FIRST, _JOBS_A_TICK = (JobRow.state.in_(ENDED), JobRow.served_at), 100


class Scheduler:
    def __init__(self, database: Database, settings: Settings) -> None:
        self.database, self.settings = database, settings
        self.planning = Planning(database, settings)
        self._woken, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._process = multiprocessing.get_context("fork").Process(target=self._run, daemon=True)
        self._reap_at = 0.0

    def start(self) -> None:
        """Call from the main thread, before any other exists."""
        self.database.disconnect()
        self._process.start()

    def stop(self) -> None:
        # All that it does is safe to cut short.
        self._process.kill()
        self._process.join()

    @property
    def sentinel(self) -> int:
        """Return a descriptor that becomes readable when the process has ended."""
        return self._process.sentinel

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b".")

    def _hold_off_reaping(self) -> None:
        """While the server or the database was down nobody could send a heartbeat, so silence proves nothing yet."""
        self._reap_at = time.monotonic() + self.settings.lease_s

    def _run(self) -> None:
        die_with_parent()
        # When cores are short, requests go first: a late heartbeat costs a trial, a late plan only a moment.
        os.nice(10)
        signal.set_wakeup_fd(-1)
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, signal.SIG_IGN)
        self._hold_off_reaping()
        while True:
            if io.select([self._woken], [], [], _TICK_S)[0]:
                os.read(self._woken, 2**16)
            try:
                self._tick()
            except Exception as error:
                known = isinstance(error, STORAGE_ERRORS)
                log.error("the scheduler will try again", extra={"cause": str(error)[:300]}, exc_info=not known)
                self._hold_off_reaping()
                time.sleep(_TICK_S)

    def _tick(self) -> None:
        self._reap_if_due()
        with self.database.read() as session:
            changed = session.scalars(
                select(JobRow.id).where(JobRow.needs_planning).order_by(*_LIVE_FIRST).limit(_JOBS_A_TICK)
            ).all()
        if len(changed) == _JOBS_A_TICK:
            self.wake()
        for job_id in changed:
            self.planning.plan(job_id)
            self._reap_if_due()

    def _reap_if_due(self) -> None:
        if time.monotonic() >= self._reap_at:
            with self.database.write() as session:
                leases.reap(session)
            self._reap_at = time.monotonic() + self.settings.heartbeat_s
