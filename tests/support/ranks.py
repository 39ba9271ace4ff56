"""Probes jobs and runs tasks on the rig's real ranks."""

from autotune.jobs.parse import parse_job
from autotune_worker.launch.spec import LaunchSpec
from tests.support.jobs import tiny_job


def in_ranks(rig, task, argument, ranks=2):
    ending = rig.launcher.run(LaunchSpec(f"tests.support.tasks.training:{task}", argument, ranks=ranks, timeout_s=120))
    assert len(ending.results) == ranks and "Traceback" not in ending.log, ending.log
    return ending.results


def probe(rig, **sections):
    return rig.probe(parse_job(tiny_job(**sections)))


ASKED = {"offload_optimizer": True, "offload_ratio": [1, 0.5], "cpu_threads": [1, 2]}


def on_drive(rig, ssd, hardware=(), **sections):
    return probe(rig, hardware=dict(hardware, nvme_path=str(ssd)), search={"space": ASKED}, **sections)
