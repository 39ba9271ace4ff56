"""Runs a second fork server, for an engine whose libraries lie in a folder of their own."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import forkserver
from pathlib import Path


class SeparateForkServer:
    def __init__(self, folder: Path, env: dict[str, str], preload: list[str]) -> None:
        self._folder, self._env, self._server = folder, env, forkserver.ForkServer()
        self._server.set_forkserver_preload(preload)

    def start(self) -> None:
        """Begin its imports now, rather than when its first trial is due."""
        with self.in_use():
            self._server.ensure_running()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Stand in for the only fork server that multiprocessing knows. A child gets this process's search path."""
        usual = forkserver.connect_to_new_process, sys.path, {name: os.environ.get(name) for name in self._env}
        forkserver.connect_to_new_process, sys.path = (
            self._server.connect_to_new_process,
            [str(self._folder), *sys.path],
        )
        os.environ.update(self._env)
        try:
            yield
        finally:
            forkserver.connect_to_new_process, sys.path, variables = usual
            for name, value in variables.items():
                del os.environ[name]
                os.environ.update({} if value is None else {name: value})
