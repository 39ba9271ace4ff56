"""Describes the devices, memory and libraries that this process was given, read without starting CUDA."""

import os
import platform
import socket
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import pynvml

from autotune.engines.registry import ENGINES
from autotune.errors import BadInput
from autotune.facts import Machine
from autotune.knobs import NEWER_KNOBS
from autotune.protocol import Registration
from autotune.switches.fused_layers import LIGER
from autotune.values import GIB, Device, Precision
from autotune_worker.node.colossalai import installed_versions
from autotune_worker.node.host import adapter_gb_per_s, available_host_gib, numa_nodes

_LIBRARIES = ("torch", "transformers", "deepspeed", "peft", "sharding-autotune")
_PACKAGES = ("accelerate", LIGER)
_SETTINGS = ("NCCL_", "TORCH_NCCL_", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
# These differ between alike nodes, or change only logging.
_LOCAL_SETTINGS = ("NCCL_HOSTID", "NCCL_DEBUG", "NCCL_SOCKET_IFNAME", "NCCL_VERSION")


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    memory_gib: float
    capability: int
    minor_capability: int = 0

    @property
    def desktop_gib(self) -> float:
        """Return the most that a desktop or the like would hold. More means that someone is computing."""
        return max(0.1 * self.memory_gib, 2)

    def load_percent(self) -> int:
        try:
            return int(pynvml.nvmlDeviceGetUtilizationRates(pynvml.nvmlDeviceGetHandleByUUID(self.uuid)).gpu)
        except pynvml.NVMLError_NotSupported:
            return 0

    def nearest_cores(self) -> set[int]:
        handle = pynvml.nvmlDeviceGetHandleByUUID(self.uuid)
        try:
            masks = pynvml.nvmlDeviceGetCpuAffinity(handle, -(-(os.cpu_count() or 1) // 64))
        except pynvml.NVMLError:
            # A virtual machine may not say.
            return set()
        return {64 * word + bit for word, mask in enumerate(masks) for bit in range(64) if mask >> bit & 1}

    def used_gib(self) -> float:
        handle = pynvml.nvmlDeviceGetHandleByUUID(self.uuid)
        return float(pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2).used / GIB)


@cache
def visible_gpus() -> tuple[Gpu, ...]:
    """Return the cards that CUDA_VISIBLE_DEVICES allows, in its order."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return ()
    gpus = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        gpus.append(
            Gpu(
                uuid=pynvml.nvmlDeviceGetUUID(handle),
                name=pynvml.nvmlDeviceGetName(handle),
                memory_gib=(memory.total - memory.reserved) / GIB,
                capability=major,
                minor_capability=minor,
            )
        )
    return choose_gpus(gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))


def choose_gpus(gpus: list[Gpu], visible: str | None) -> tuple[Gpu, ...]:
    if visible is None:
        return tuple(gpus)
    chosen = []
    for word in map(str.strip, visible.split(",")):
        named = [gpu for i, gpu in enumerate(gpus) if word == str(i) or (word[:4] == "GPU-" and word in gpu.uuid)]
        if not named:
            # As CUDA does, ignore everything from the first entry that names no card.
            break
        chosen.append(named[0])
    return tuple(chosen)


def default_device() -> Device:
    return "cuda" if visible_gpus() else "cpu"


def _versions(packages: tuple[str, ...]) -> dict[str, str]:
    found = {}
    for name in packages:
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            continue
    return found


def _cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.split(":", 1)[1].strip() for line in lines if line.startswith("model name")), platform.machine())


def describe(device: Device, ranks_per_device: int = 1) -> Machine:
    cores, host_gib = len(os.sched_getaffinity(0)), available_host_gib()
    precisions: tuple[Precision, ...] = ("fp32", "bf16")
    if device == "cpu":
        # A CPU job's ranks divide this between them.
        name, count, memory, free, driver = _cpu_name(), cores, host_gib, host_gib, None
    else:
        gpus = visible_gpus()
        if not gpus:
            raise BadInput("hardware.device", "hardware.device is cuda, but this machine shows no GPU; use cpu")
        if len({gpu.name for gpu in gpus}) > 1:
            raise BadInput("hardware.gpu", "this machine's cards differ; choose alike ones with CUDA_VISIBLE_DEVICES")
        name, count, memory = gpus[0].name, len(gpus), gpus[0].memory_gib / ranks_per_device
        # A busy card is waited for, not planned around.
        foreign = max(used if (used := gpu.used_gib()) < gpu.desktop_gib else 0 for gpu in gpus)
        free, driver = memory - foreign / ranks_per_device, pynvml.nvmlSystemGetDriverVersion()
        precisions = ("bf16", "fp16", "fp32") if gpus[0].capability >= 8 else ("fp16", "fp32")
    return Machine(
        device=device,
        name=name,
        devices=count * ranks_per_device,
        memory_gib=round(memory, 2),
        free_gib=round(free, 2),
        host_memory_gib=round(host_gib, 2),
        cores=cores,
        precisions=precisions,
        ranks_per_device=ranks_per_device,
        numa_nodes=numa_nodes(),
        adapter_gb_per_s=adapter_gb_per_s(),
        driver=driver,
        versions={"python": ".".join(platform.python_version_tuple()[:2])}
        | _versions(_LIBRARIES)
        | (installed_versions() if device == "cuda" else {}),
        knobs=tuple(NEWER_KNOBS),
        packages=_versions(_PACKAGES),
        settings={
            key: value
            for key, value in os.environ.items()
            if key.startswith(_SETTINGS) and not key.startswith(_LOCAL_SETTINGS)
        },
    )


def registration(machine: Machine, name: str | None = None, rendezvous: str | None = None) -> Registration:
    return Registration(
        name=name or socket.gethostname(),
        machine=machine,
        engines=tuple(engine for engine in ENGINES if ENGINES[engine].library in machine.versions),
        rendezvous=rendezvous,
    )
