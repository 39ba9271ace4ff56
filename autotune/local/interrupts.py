"""Puts off Ctrl-C until a point where it is safe to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def deferred_interrupt() -> Iterator[Callable[[], None]]:
    """Yield a function that raises KeyboardInterrupt if one is due, as the block's end does. A second is not put off.

    One that lands inside httpx or Popen.poll can leave a lock held, and the cleanup then waits for it forever.
    """
    due = False

    def raise_if_due() -> None:
        if due:
            raise KeyboardInterrupt

    def on_signal(*_: object) -> None:
        nonlocal due
        raise_if_due()
        due = True

    in_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            # A program that calls Autotune keeps its own handlers.
            if in_main_thread and signal.getsignal(number) is signal.default_int_handler:
                stack.callback(signal.signal, number, signal.signal(number, on_signal))
        yield raise_if_due
    raise_if_due()
