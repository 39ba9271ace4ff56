"""Asks the kernel for the few things that child processes need."""

import ctypes
import signal
import socket

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends, even by `kill -9`."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def set_process_name(name: str) -> None:
    """Name this process. Linux keeps the first 15 bytes."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())


def free_port() -> int:
    with socket.socket() as spare:
        spare.bind(("", 0))
        return int(spare.getsockname()[1])
