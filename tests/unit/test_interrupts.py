import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from autotune.local.interrupts import deferred_interrupt


@pytest.fixture(autouse=True, params=[signal.SIGINT, signal.SIGTERM])
def stop(request):
    before = signal.signal(request.param, signal.default_int_handler)
    yield request.param
    signal.signal(request.param, before)


def steps_taken(*steps):
    taken = []
    try:
        with deferred_interrupt() as raise_if_interrupted:
            for step in steps:
                if step == "check":
                    raise_if_interrupted()
                else:
                    signal.raise_signal(step)
                taken.append(step)
    except KeyboardInterrupt:
        taken.append("interrupted")
    return taken


def test_an_interrupt_waits_for_the_next_check_or_the_end(stop):
    assert steps_taken("check", stop, "check") == ["check", stop, "interrupted"]
    assert steps_taken(stop) == [stop, "interrupted"]
    assert signal.getsignal(stop) is signal.default_int_handler


def test_a_second_interrupt_does_not_wait(stop):
    assert steps_taken(stop, stop) == [stop, "interrupted"]


def test_the_callers_own_handler_is_kept(stop):
    seen = []
    signal.signal(stop, lambda number, _: seen.append(number))
    assert (steps_taken(stop, "check"), seen) == ([stop, "check"], [stop])


def test_a_job_can_be_followed_from_another_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(steps_taken, "check").result() == ["check"]
