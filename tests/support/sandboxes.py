"""Runs programs in real sandboxes, as root or as an unprivileged user."""

import contextlib
import functools
import os
import pickle
import shutil
import stat
import subprocess
import tempfile
import traceback
from pathlib import Path

import psutil

from autotune_worker.sandbox import VARIABLE, landlock
from autotune_worker.sandbox.libc import call
from tests.support.needs import unavailable

NOBODY, OTHER_GROUP = 65534, 65533
_SET_DUMPABLE, _NEW_USERS = 4, 0x10000000


def forked(function):
    """Returns what the function returns in a child process."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            try:
                answer = True, function()
            except BaseException:
                answer = False, traceback.format_exc()
            with os.fdopen(writing, "wb") as pipe:
                pickle.dump(answer, pipe)
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        ok, value = pickle.load(pipe)
    os.waitpid(pid, 0)
    assert ok, value
    return value


def become(user):
    # Python's own files may be unreadable afterwards, so what is loaded on first use is loaded now.
    psutil.disk_partitions(all=True)
    if user != os.geteuid():
        os.setgroups([OTHER_GROUP])
        os.setgid(user)
        os.setuid(user)
        # Or its files in /proc would stay root's.
        call("prctl", _SET_DUMPABLE, 1, 0, 0, 0)


def forbid_namespaces():
    """Leaves this process as in an ordinary container. The limits are those of a namespace of its own."""
    user, group = os.geteuid(), os.getegid()
    call("unshare", _NEW_USERS)
    for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
        Path("/proc/self", name).write_text(text)
    for kind in ("user", "mnt"):
        Path(f"/proc/sys/user/max_{kind}_namespaces").write_text("0")


@functools.cache
def _may_mount(user):
    def attempt():
        become(user)
        words = ["unshare", "--map-root-user", "--mount", "mount", "-t", "tmpfs", "tmpfs", tempfile.gettempdir()]
        return subprocess.run(words, capture_output=True).returncode == 0

    return bool(shutil.which("unshare")) and forked(attempt)


def need_sandbox(kind, user):
    if os.geteuid() not in (0, user):
        unavailable("this needs root")
    if not (landlock.version() if kind == "landlock" else _may_mount(user)):
        unavailable(f"the kernel offers no {kind} to user {user}")


@contextlib.contextmanager
def home_of(user):
    """Yields a folder that the user can reach, which pytest's own is not."""
    with tempfile.TemporaryDirectory() as name:
        os.chown(name, user, -1)
        yield Path(name).resolve()


def as_user(user, home, kind, function):
    def work():
        become(user)
        os.environ.clear()
        os.environ.update({"HOME": str(home), "PATH": os.defpath, VARIABLE: kind})
        return function()

    return forked(work)


def sandboxed(scratch, program):
    """Returns the kind of sandbox, and what the program returned in it."""
    with scratch.sandbox([], os.environ) as sandbox:
        return sandbox.kind, forked(lambda: sandbox.enter() or program())


def snapshot(folder):
    """Everything about a folder's files, apart from when they were last read and how many links they have."""
    found = {}
    for path in (folder, *folder.rglob("*")):
        status = path.lstat()
        contents = path.readlink() if path.is_symlink() else stat.S_ISREG(status.st_mode) and path.read_bytes()
        found[path] = status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns, hash(contents)
    return found
