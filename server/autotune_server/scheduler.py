"""The server's background thread: reaps dead leases, and plans every job that has changed."""

import logging
import threading
import time

from sqlalchemy import select

from autotune_server.database import Database
from autotune_server.planning import STORAGE_ERRORS, Planning
from autotune_server.queue import leases
from autotune_server.settings import Settings
from autotune_server.tables import JobRow

log = logging.getLogger(__name__)

_TICK_S = 0.5


class Scheduler:
    def __init__(self, database: Database, settings: Settings) -> None:
        self.database, self.settings = database, settings
        self.planning = Planning(database, settings)
        self._woken, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)
        self._hold_off_reaping()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self.wake()
        self._thread.join(10)

    def wake(self) -> None:
        self._woken.set()

    def _hold_off_reaping(self) -> None:
        """While the server or the database was down nobody could send a heartbeat, so silence proves nothing yet."""
        self._reap_at = time.monotonic() + self.settings.lease_s

    def _run(self) -> None:
        while not self._stopping.is_set():
            self._woken.wait(_TICK_S)
            self._woken.clear()
            try:
                self._tick()
            except Exception as error:
                known = isinstance(error, STORAGE_ERRORS)
                log.error("the scheduler will try again", extra={"cause": str(error)[:300]}, exc_info=not known)
                self._hold_off_reaping()
                self._stopping.wait(_TICK_S)

    def _tick(self) -> None:
        if time.monotonic() >= self._reap_at:
            with self.database.write() as session:
                leases.reap(session)
            self._reap_at = time.monotonic() + self.settings.heartbeat_s
        with self.database.read() as session:
            changed = session.scalars(select(JobRow.id).where(JobRow.needs_planning).order_by(JobRow.served_at)).all()
        for job_id in changed:
            if not self._stopping.is_set():
                self.planning.plan(job_id)
