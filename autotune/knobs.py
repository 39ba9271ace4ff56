"""A config: the value of each knob that acts in one trial."""

from typing import Annotated, Any, Literal

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from autotune.values import Count, EngineName, Frozen, Share, Whole

KnobValue = Any
"""A number, a switch or a name, as its knob has it."""
Policy = Literal["static", "auto"]
Stage = Annotated[Whole, Field(le=3)]
MAX_THREADS = 1024
Threads = Annotated[Count, Field(le=MAX_THREADS)]


class Config(Frozen):
    """Knobs that do not act at this engine and stage are None, so configs that would run alike are equal."""

    engine: EngineName
    """`deepspeed`, `fsdp` or `colossalai`."""
    stage: Stage
    """ZeRO stage; always 3 for Gemini. Under fsdp: 0 is DDP, 2 keeps parameters gathered until backward, 3 does not."""
    micro_batch: Count
    """Samples in one forward pass on one rank."""
    grad_accum: Count
    """Micro-batches in one optimizer step. Derived from the global batch."""
    activation_checkpointing: bool = False
    """Recompute each block's activations in backward."""
    offload_optimizer: bool = False
    """Keep optimizer state in host memory and update it on the CPU."""
    offload_param: bool = False
    """Keep parameter shards in host memory too."""
    reduce_bucket_size: Count | None = None
    """Gradient elements reduced at once. DeepSpeed stages 1-3, and DDP."""
    overlap_comm: bool | None = None
    """Reduce gradients on a side stream. DeepSpeed stages 1-3."""
    allgather_bucket_size: Count | None = None
    """DeepSpeed does not read it, so it is swept only when `search.space` names it. Stages 1-3."""
    prefetch_bucket_size: Whole | None = None
    """Parameter elements gathered ahead of use. DeepSpeed stage 3."""
    param_persistence_threshold: Whole | None = None
    """Parameters up to this many elements stay gathered. DeepSpeed stage 3."""
    max_live_parameters: Whole | None = None
    """Prefetching stops when this many elements are gathered. DeepSpeed stage 3."""
    max_reuse_distance: Whole | None = None
    """A parameter stays gathered if it is used again within this many elements. DeepSpeed stage 3."""
    leaf_blocks: bool | None = None
    """Gather each block at once, in place of hooks on every layer. DeepSpeed stage 3."""
    hpz_partition_size: Count | None = None
    """Keep a second copy of the weights, sharded over this many ranks; 1 is off. DeepSpeed stage 3, several nodes."""
    sub_group_size: Count | None = None
    """Elements updated at once by the optimizer. DeepSpeed stage 3 with offload."""
    offload_ratio: Share | None = None
    """The share of those sub-groups that is offloaded; the device updates the rest. DeepSpeed stage 3 with offload."""
    nvme_optimizer: bool | None = None
    """Keep the offloaded optimizer state under `hardware.nvme_path`. DeepSpeed stage 3."""
    nvme_param: bool | None = None
    """Keep the offloaded parameters there. DeepSpeed stage 3."""
    pin_memory: bool | None = None
    """Page-lock host buffers: copies are faster, and take more host memory. DeepSpeed with offload, and Gemini."""
    cpu_threads: Threads | None = None
    """Threads of each rank's optimizer on the host (`OMP_NUM_THREADS`). With offload."""
    bind_cores: bool | None = None
    """Keep each rank on the cores nearest its card. With offload, on several GPUs of a node."""
    prefetch_blocks: Whole | None = None
    """Blocks gathered ahead explicitly; 0 leaves it to FSDP2. Needs `launcher: torch`."""
    shard_group_size: Count | None = None
    """Shard over this many ranks, and replicate across such groups (hybrid sharding). FSDP2, several nodes."""
    sync_each_micro_batch: bool | None = None
    """Reduce gradients after every micro-batch, so they stay sharded. FSDP2 with accumulation."""
    reshard_after_backward: bool | None = None
    """Free gathered parameters between micro-batches. FSDP2 with accumulation. Needs `launcher: torch`."""
    placement_policy: Policy | None = None
    """`static` places chunks by the three fractions; `auto` by the memory that its first step leaves free. Gemini."""
    shard_param_frac: Share | None = None
    """0 keeps chunks gathered from forward to backward, and 1 releases each after use. Gemini, static."""
    offload_optim_frac: Share | None = None
    """How much optimizer state lies on the host. Far less than 1 already moves all of it. Gemini, static."""
    offload_param_frac: Share | None = None
    """Above 0, the model is built on the host; at 1, weights return there after use. Needs the other two at 1."""
    warmup_non_model_data_ratio: Share | None = None
    """The share of the device that the first step keeps free for activations. Gemini, auto."""
    gpu_margin_mem_ratio: Share | None = None
    """The share of what is then free that takes optimizer state. Gemini, auto; 0 with accumulation."""
    max_prefetch: Whole | None = None
    """Chunks gathered ahead of use. Gemini."""

    @model_serializer(mode="wrap")
    def _acting_only(self, handler: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        # A return annotation would replace the fields in the OpenAPI schema.
        return {name: value for name, value in handler(self).items() if value is not None}

    @property
    def family(self) -> tuple[EngineName, int]:
        return self.engine, self.stage

    @property
    def knobs(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if value is not None}

    @property
    def kept_for_reuse(self) -> float:
        """The last elements of forward, which ZeRO-3 leaves gathered since backward soon comes back to them."""
        # For a leaf, DeepSpeed counts only the way to the start of backward, and not the way back.
        return (self.max_reuse_distance or 0) / (1 if self.leaf_blocks else 2)

    @property
    def partly_offloaded(self) -> bool:
        return self.offload_optimizer and self._offload_fraction < 1

    @property
    def _offload_fraction(self) -> float:
        return next((each for each in (self.offload_ratio, self.offload_optim_frac) if each is not None), 1)

    @property
    def on_nvme(self) -> bool:
        return bool(self.nvme_optimizer or self.nvme_param)

    @property
    def method(self) -> str:
        if self.engine == "deepspeed":
            return f"ZeRO-{self.stage}"
        if self.engine == "colossalai":
            return "Gemini"
        return "DDP" if self.stage == 0 else f"FSDP2 stage {self.stage}"

    @property
    def label(self) -> str:
        """The knobs that matter most, in a few words."""
        parts = [self.method, f"{self.micro_batch} x {self.grad_accum}"]
        if (self.hpz_partition_size or 1) > 1:
            parts.append(f"hpZ {self.hpz_partition_size}")
        if self.shard_group_size:
            parts.append(f"sharded over {self.shard_group_size}")
        if self.activation_checkpointing:
            parts.append("checkpointing")
        if self.placement_policy == "auto":
            parts.append("automatic placement")
        elif self.offload_optimizer:
            offload = "full offload" if self.offload_param else "optimizer offload"
            parts.append(offload + f" ({self._offload_fraction:g})" * self.partly_offloaded + " to NVMe" * self.on_nvme)
        return ", ".join(parts)

    @property
    def details(self) -> str:
        """The knobs that the label leaves out."""
        return " ".join(f"{name}={show(value)}" for name, value in self.knobs.items() if name not in COMMON_KNOBS)


COMMON_KNOBS = (
    "engine",
    "stage",
    "micro_batch",
    "grad_accum",
    "activation_checkpointing",
    "offload_optimizer",
    "offload_param",
)
HOST_KNOBS = ("cpu_threads", "bind_cores")
"""Set by the launcher, under any engine whose optimizer runs on the host."""


def distance(one: KnobValue, other: KnobValue) -> float:
    return float(one != other if isinstance(one, str) else abs(one - other))


def show(value: object) -> str:
    """A knob's value as a user would type it: true, 8, 2e8."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) and value >= 10_000 and float(short := f"{value:.3g}") == value:
        return short.replace("e+0", "e").replace("e+", "e")
    return str(value)
