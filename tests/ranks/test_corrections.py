"""The arithmetic that turns an emulated step into a real rank's. It starts no rank, but its package imports torch."""

import pytest

from autotune.trial import Collective
from autotune_worker.emulation.corrections import HostCost, crowding_s, nccl_kernels_s


def moved(kind, gb_per_s, link_s=1.0, exposed_s=0.0, nodes=1):
    size = int(2 * gb_per_s * 1e9 * link_s)
    return Collective(kind=kind, ranks=2, nodes=nodes, count=1, bytes=size, link_s=link_s, exposed_s=exposed_s)


def test_only_the_host_time_that_a_waiting_gpu_felt_is_taken_out():
    cost = HostCost()
    for seconds, idle in ((130e-6, True), (10e-6, True), (1.0, False), (1.0, False)):
        cost.add(seconds, on_gpu=True, device_idle=idle)
    assert (cost.seconds, cost.device_bound) == (pytest.approx(100e-6), 0.5)


def test_nccl_takes_more_of_the_gpu_on_a_faster_link_and_only_while_it_overlaps():
    def lost_s(*arguments, device_bound=1, **options):
        return nccl_kernels_s([moved(*arguments, **options)], 100, device_bound)

    assert [lost_s("reduce_scatter", speed) for speed in (5, 300, 900)] == pytest.approx([0.02, 0.15, 0.32])
    assert lost_s("reduce_scatter", 300, exposed_s=0.6) == pytest.approx(0.06)
    assert lost_s("reduce_scatter", 300, device_bound=0) == 0
    # Writing the gathered tensor already costs the emulating GPU more than that.
    assert lost_s("all_gather", 300) == 0


def test_groups_on_one_link_add_up_and_the_two_links_do_not():
    collectives = [moved("all_gather", 1), moved("send", 1), moved("all_reduce", 1, link_s=1.5, nodes=2)]
    assert [crowding_s(collectives, step_s) for step_s in (1.25, 3)] == [0.75, 0]
