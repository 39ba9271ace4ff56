"""Defines the job's fields. Rules that span fields are in rules.py."""

from functools import reduce
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag, create_model

from autotune.declarations import Knob
from autotune.knobs import KNOBS, SEPARATE_INSTALLS, Config, KnobValue
from autotune.links import LinkProfile, Links
from autotune.parallel import ParallelDims
from autotune.spec.optimizers import OPTIMIZERS, Optimizer, OptimizerName
from autotune.spec.presets import PRESETS
from autotune.values import (
    ONE_LINE,
    Count,
    Device,
    EngineName,
    Frozen,
    Label,
    LaterPhase,
    Number,
    Positive,
    Precision,
    Whole,
    omitted,
)

MAX_SEQ_LEN = 2**21
MAX_BATCH = 2**22
MAX_BASELINE_CHARS = 100_000
PLAIN_LAUNCHERS = ("trainer", "accelerate", "torch")
"""Every other launcher is a framework that is built on Trainer."""

Length = Annotated[Count, Field(ge=2, le=MAX_SEQ_LEN)]
Batch = Annotated[Count, Field(le=MAX_BATCH)]


def _as_tuple(value: Any) -> Any:
    return value if isinstance(value, list | tuple | None) else (value,)


# One value is short for a list of one.
_ONE_OR_MANY = BeforeValidator(_as_tuple)


class Section(Frozen):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


def _as_word(value: Any) -> Any:
    """JSON may hold `true`, and YAML reads `{config}` without quotes as a mapping."""
    if isinstance(value, dict) and list(value.values()) == [None]:
        return f"{{{next(iter(value))}}}"
    return str(value).lower() if isinstance(value, bool) else value


Word = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]*$"), BeforeValidator(_as_word)]


Pattern = Annotated[str, Field(min_length=1, max_length=2000, pattern=ONE_LINE)]
"""This is a name, or a regular expression."""


class Lora(Section):
    rank: Annotated[Count, Field(le=4096)] = 8
    """This is the adapters' rank."""
    targets: Annotated[tuple[Pattern, ...], _ONE_OR_MANY, Field(min_length=1, max_length=100)] = ("all-linear",)
    """These are names of the layers to adapt, or `all-linear`, or one regular expression for their whole paths."""
    target_parameters: Annotated[tuple[Label, ...], _ONE_OR_MANY, Field(max_length=100)] = omitted(())
    """These parameters are adapted too, though they are in no layer, as fused experts are not."""
    dropout: Annotated[Number, Field(lt=1)] = omitted(0.0)
    """This is the dropout before each adapter, which keeps a mask and a copy of its input."""
    train_also: Annotated[tuple[Label, ...], _ONE_OR_MANY, Field(max_length=100)] = omitted(())
    """These modules train whole, as PEFT's `modules_to_save` do."""


class Images(Section):
    per_sample: Annotated[Count, Field(le=256)] = 1
    """Each sample has this many images, whose tokens are part of `seq_len`."""
    size: Annotated[Count, Field(le=8192)] = 448
    """This is the side of an image in pixels. A tower that takes only one size gets that."""


class Model(Section):
    preset: Label | None = None
    """This is a built-in shape. Give exactly one of `preset`, `hf`, `config`, `factory` and `command`."""
    hf: Label | None = None
    """This is a hub id, or with the CLI a folder. Only its config.json is read."""
    config: dict[str, Any] | None = None
    """These are the contents of a config.json."""
    factory: Label | None = omitted()
    """This is your own function, as `module:name`, which returns `(model, make_batch, loss)`.

    The worker must allow code.
    """
    command: Annotated[tuple[Word, ...], Field(min_length=1, max_length=500)] | None = omitted()
    """This is your own script and its arguments, with placeholders such as `{config}`. The worker must allow code."""
    folder: Word | None = omitted()
    """This is where your code runs, and is imported from. The CLI sets it to where it finds that code."""
    attention: Literal["sdpa", "eager", "flash_attention_2", "flash_attention_3"] | None = None
    """This is the attention as transformers names it. The default is `sdpa` where the model has it, else `eager`."""
    lora: Lora | None = None
    """Train LoRA adapters and freeze the rest."""
    quantization: Literal["nf4", "int8"] | None = omitted()
    """Hold the frozen base in `nf4` or `int8`, by bitsandbytes. It needs `lora`."""
    double_quant: bool = omitted(True)
    """Quantise the scales of an `nf4` base too."""
    freeze: Annotated[tuple[Pattern, ...], _ONE_OR_MANY, Field(max_length=100)] = omitted(())
    """These modules do not train, and get no adapter.

    `vision` stands for all but the language model. A regular expression is matched with each parameter's whole name.
    """
    images: Images | None = omitted()
    """This is the input of a vision-language model. Without it, only text is run."""

    @property
    def own_code(self) -> str | None:
        """Return the field that names the user's code, if one does."""
        return "model.factory" if self.factory else "model.command" if self.command else None

    @property
    def known_config(self) -> dict[str, Any] | None:
        """Return the transformers config, unless it has to come from the hub."""
        return PRESETS.get(self.preset) if self.preset else self.config


class BatchRange(Section):
    min: Batch
    """This is the smallest batch that you accept."""
    max: Batch
    """This is the largest batch. Each micro-batch gets the deepest accumulation that stays within it."""


def _batch_form(value: Any) -> str:
    return "(range)" if isinstance(value, dict | BatchRange) else "(exact)"


class Training(Section):
    seq_len: Length
    """This is the longest sample, which is what must fit."""
    target_seq_len: Length | None = None
    """This is the longest output of an encoder-decoder. The default is `seq_len`."""
    typical_seq_len: Length | None = None
    """Time at this length, and still prove the fit at `seq_len`."""
    global_batch: Annotated[
        Annotated[Batch, Tag("(exact)")] | Annotated[BatchRange, Tag("(range)")], Discriminator(_batch_form)
    ]
    """An optimizer step takes exactly this many samples over all ranks. A range is written `{min: 96, max: 160}`."""
    precision: Precision | None = None
    """It is `bf16`, `fp16` or `fp32`. The default is `bf16` on cuda and `fp32` on cpu."""
    optimizer: OptimizerName = "adamw"
    """It is `adamw`, `adam`, `sgd`, `adafactor`, `muon`, or one of Trainer's 8-bit, 4-bit and paged AdamWs."""
    master_weights: Literal["fp32", "none"] = omitted("fp32")
    """With `none`, trained weights and their optimizer state are in the compute type."""
    task: Literal["sft", "dpo"] = omitted("sft")
    """With `dpo`, a sample is a chosen and a rejected sequence, and there is a reference model unless LoRA serves."""
    packing: bool = omitted(False)
    """Samples are packed to `seq_len`, so there is no padding."""
    chunked_loss: bool = omitted(False)
    """The trainer's own loss never holds the whole logits, as with Cut Cross Entropy. `launcher: trl` implies it."""
    reentrant_checkpointing: bool = omitted(False)
    """Checkpoint as `use_reentrant=True` does, which is LLaMA-Factory's default."""
    gradient_clipping: Number = 1.0
    """This is the largest gradient norm; 0 turns clipping off."""
    allow_float8: bool = omitted(False)
    """Let the search multiply in float8, which changes the arithmetic beyond rounding. It needs torchao and `bf16`."""
    tokens: Count | None = omitted()
    """The whole run has this many tokens. With it, a result has the run's hours, and with a price its cost."""
    eval_micro_batch: Batch = omitted(8)
    """One rank evaluates this many samples at once, for `search.prove`. The default is Trainer's."""

    @property
    def batch_bounds(self) -> tuple[int, int]:
        batch = self.global_batch
        return (batch.min, batch.max) if isinstance(batch, BatchRange) else (batch, batch)


def _profile_form(value: Any) -> str:
    return "(path)" if isinstance(value, str) else "(contents)"


Profile = Annotated[
    Annotated[Label, Tag("(path)")] | Annotated[LinkProfile, Tag("(contents)")], Discriminator(_profile_form)
]
Bandwidth = Annotated[Number, Field(ge=0.001)]


class Emulate(Section):
    intra_node_gb_per_s: Bandwidth | None = None
    """This is the bus bandwidth within a node, in gigabytes a second, as nccl-tests reports it."""
    inter_node_gb_per_s: Bandwidth | None = None
    """This is the bus bandwidth of a collective over all ranks of several nodes."""
    profile: Profile | None = None
    """This is what `autotune-worker links` saved: its contents, or with the CLI its path. A bandwidth overrides it."""


class CardFigures(Frozen):
    """A figure that is left out is that of the card in `hardware.gpu`, or else an A100's."""

    model_config = ConfigDict(extra="forbid")

    memory_gib: Positive
    """This is the card's memory as CUDA reports it."""
    half_tflops: Annotated[Number, Field(ge=0.001)] | None = None
    """This is its dense 16-bit matrix rate, without sparsity."""
    fp32_tflops: Annotated[Number, Field(ge=0.001)] | None = None
    """This is its fp32 rate."""
    memory_gb_per_s: Bandwidth | None = None
    """This is its memory's bandwidth."""
    link_gb_per_s: Bandwidth | None = None
    """This is the bus bandwidth between the cards of a node, as nccl-tests reports it."""
    compute_capability: Annotated[Positive, Field(le=50)] | None = None
    """bf16 needs 8.0, and float8 needs 8.9."""


class Hardware(Section):
    device: Device = "cuda"
    """It is `cuda` or `cpu`. `autotune run` defaults to `cpu` on a machine with no GPU."""
    nodes: Annotated[Count, Field(le=1024)] = 1
    """Each node is one worker."""
    devices_per_node: Annotated[Count, Field(le=256)] = 1
    """Each node has this many ranks, which are GPUs or CPU cores."""
    gpu: Label | None = None
    """Only workers whose card's name holds these words take the job (A40 is not A4000)."""
    card: CardFigures | None = omitted()
    """These figures describe a card that Autotune does not know, such as `{memory_gib: 60, half_tflops: 400}`."""
    memory_gib: Positive | None = None
    """This is a cap per device, to tune for a smaller card."""
    host_memory_gib: Positive | None = None
    """This is a cap per node."""
    nvme_path: Label | None = omitted()
    """This is a folder on each node's fast drive, which allows DeepSpeed's NVMe offload. The worker must allow it."""
    price_per_gpu_hour: Positive | None = omitted()
    """This is what you pay for one GPU, in your own currency."""
    emulate: Emulate | None = omitted()
    """One device plays one rank of this cluster."""

    @property
    def ranks(self) -> int:
        return self.nodes * self.devices_per_node

    @property
    def emulated(self) -> bool:
        """A cluster of one rank is the device itself."""
        return self.emulate is not None and self.ranks > 1

    @property
    def needed(self) -> tuple[int, int]:
        """Return the real workers that a job takes at once, and the devices on each."""
        return (1, 1) if self.emulated else (self.nodes, self.devices_per_node)

    @property
    def emulated_links(self) -> Links | None:
        if not (self.emulate and self.emulated):
            return None
        return Links(nodes=self.nodes, devices_per_node=self.devices_per_node, **dict(self.emulate))


_LISTED = Field(min_length=1, max_length=64)
Engines = Annotated[tuple[EngineName, ...], _ONE_OR_MANY, _LISTED]
# The released JSON has these as null while they are unused, and an idempotency key is checked against that text.
_WRITTEN_AS_NULL = (
    *("engine", "stage", "micro_batch", "activation_checkpointing", "offload_optimizer", "offload_param"),
    *("reduce_bucket_size", "overlap_comm", "allgather_bucket_size", "prefetch_bucket_size", "leaf_blocks"),
    *("param_persistence_threshold", "max_live_parameters", "max_reuse_distance", "sub_group_size"),
    *("prefetch_blocks", "sync_each_micro_batch", "reshard_after_backward"),
)

if TYPE_CHECKING:

    class _Lists(Section):
        def __getattr__(self, knob: str) -> tuple[Any, ...] | None: ...
else:
    _lists = {
        name: (
            Annotated[tuple[knob.type, ...], _ONE_OR_MANY, _LISTED] | None,
            None if name in _WRITTEN_AS_NULL else omitted(),
        )
        for name, knob in KNOBS.items()
        if name != "grad_accum"
    }
    _Lists = create_model("_Lists", __base__=Section, **_lists)


class Listed(_Lists):
    """The user allows these values for each knob. One value pins it."""

    def values(self, knob: str) -> tuple[KnobValue, ...]:
        """Return the values that are listed for this knob, which are none if it is left to Autotune."""
        return tuple(dict.fromkeys(getattr(self, knob) or ()))


class Budget(Section):
    """These fields may change while a job keeps its trials."""

    max_trials: Annotated[Count, Field(le=1000)] = 30
    """The search runs at most this many trials. The finalists' re-runs come on top."""
    max_minutes: Annotated[Positive, Field(le=10080)] = 20
    """Trials take at most this long, queueing and compiling aside. Time is kept back for the finalists."""
    trial_timeout_s: Annotated[Positive, Field(le=86400)] = 600
    """A trial that takes longer ends as `timeout`."""


class Search(Budget):
    engines: Engines = ("deepspeed", "fsdp")
    """`fsdp` covers DDP and FSDP2, and `colossalai` is Gemini. With a baseline, the default is its engine."""
    launcher: Literal["trainer", "accelerate", "torch", "trl", "axolotl", "llamafactory"] = "trainer"
    """It is `trainer`, `accelerate`, `torch`, `trl`, `axolotl` or `llamafactory`. Only what it can set is searched."""
    space: Listed = Listed()
    """This lists any knob's values, wherever that knob acts. One value pins it."""
    kernels: bool = omitted(True)
    """Search `compile`, `fused_loss` and `fused_layers`. With false, only the values that you list are tried."""
    edits: bool = omitted(False)
    """Allow answers that need one added line, `autotune.apply(model, "tuned")`. `launcher: torch` implies it."""
    screen: bool = omitted(False)
    """Emulate the candidates, one on each device, and spend the real cluster on the finalists and the baseline."""
    prove: Annotated[tuple[LaterPhase, ...], _ONE_OR_MANY] = omitted(())
    """Each finalist must also fit in these phases: `evaluation`, `saving` or `loading`."""
    headroom: Annotated[Number, Field(le=0.9)] = 0.05
    """This is the share of device memory to leave unused."""
    seed: Annotated[Whole, Field(lt=2**31)] = 0
    """This seeds the weights, the data and the sampler."""


class Baseline(Section):
    """This is what runs today. It is exempt from `search.space` and from the headroom."""

    file: Label | None = None
    """This is a DeepSpeed JSON or accelerate YAML file.

    `baseline: PATH` is short for this. The CLI sends it as `text`.
    """
    text: Annotated[str, Field(max_length=MAX_BASELINE_CHARS)] | None = None
    """These are that file's contents."""
    config: dict[str, Any] = Field(default_factory=dict)
    """These are knobs that are set outside the file, such as `micro_batch` and `activation_checkpointing`; or all of
    them.
    """


def _as_baseline(value: Any) -> Any:
    return {"file": value} if isinstance(value, str) else value


_NEWER_FIELDS = (
    *(f"model.{name}" for name in ("quantization", "double_quant", "freeze", "images")),
    *("model.lora.dropout", "model.lora.train_also", "model.lora.target_parameters"),
    *(f"training.{name}" for name in ("master_weights", "task", "packing", "reentrant_checkpointing", "allow_float8")),
    *("training.chunked_loss", "training.tokens", "hardware.price_per_gpu_hour", "hardware.card"),
)


def _at(data: Any, path: str) -> Any:
    return reduce(lambda inner, key: (inner or {}).get(key), path.split("."), data)


class Job(Section):
    name: Label | None = None
    """The default is the model's name."""
    model: Model
    training: Training
    hardware: Hardware = Hardware()
    search: Search = Search()
    baseline: Annotated[Baseline | None, BeforeValidator(_as_baseline)] = omitted()

    @property
    def title(self) -> str:
        model = self.model
        code = model.factory or next((word for word in model.command or () if word != "-m"), None)
        return self.name or model.preset or model.hf or code or str((model.config or {}).get("model_type"))

    @property
    def engines(self) -> tuple[EngineName, ...]:
        """Return the engines that its worker needs. A baseline adds its own, if a worker may lack that."""
        own: Any = self.baseline and self.baseline.config.get("engine")
        return (*self.search.engines, own) if own in list(SEPARATE_INSTALLS) else self.search.engines

    @property
    def named_knobs(self) -> dict[str, list[KnobValue]]:
        """Return each knob that `search.space` or the baseline names, with all the values that they give it."""
        own = self.baseline.config if self.baseline else {}
        named = {name: [*(values or ()), *([own[name]] if name in own else ())] for name, values in self.search.space}
        return {name: values for name, values in named.items() if values}

    def dims(self, config: Config | None = None) -> ParallelDims:
        """Return the layout of the ranks under this config, or without one, under full sharding."""
        ranks = self.hardware.ranks
        shard = ranks if not config else (config.shard_group_size or ranks) if config.stage else 1
        return ParallelDims(replicate=ranks // shard, shard=shard)

    def samples_per_step(self, config: Config) -> int:
        return config.micro_batch * config.grad_accum * self.dims(config).data_parallel

    @property
    def allows_edits(self) -> bool:
        return self.search.edits or self.search.launcher == "torch"

    def can_set(self, knob: Knob) -> bool:
        """Return whether the download has a way to set this knob."""
        launcher = self.search.launcher if self.search.launcher in PLAIN_LAUNCHERS else "trainer"
        return launcher in knob.launchers or (knob.by_edit and self.search.edits and not self.model.own_code)

    def needs_apply(self, config: Config) -> bool:
        """Return whether the user's script has to call `autotune.apply` for this config."""
        changed = (KNOBS[name] for name, value in config.knobs.items() if value != KNOBS[name].default)
        edited = config.needs_edits and not self.has_own_loss
        return edited or any(each.by_edit and self.search.launcher not in each.launchers for each in changed)

    @property
    def screened(self) -> bool:
        return self.search.screen and self.hardware.ranks > 1

    @property
    def precision(self) -> Precision:
        return self.training.precision or ("bf16" if self.hardware.device == "cuda" else "fp32")

    @property
    def compute_bytes(self) -> int:
        return 4 if self.precision == "fp32" else 2

    @property
    def master_bytes(self) -> int:
        return 4 if self.training.master_weights == "fp32" else self.compute_bytes

    @property
    def optimizer(self) -> Optimizer:
        return OPTIMIZERS[self.training.optimizer]

    @property
    def sequences_per_sample(self) -> int:
        return 2 if self.training.task == "dpo" else 1

    @property
    def has_own_loss(self) -> bool:
        return self.training.chunked_loss or self.search.launcher == "trl"

    @property
    def has_reference_model(self) -> bool:
        return self.training.task == "dpo" and not self.model.lora

    @property
    def newer_field(self) -> str | None:
        """Return a field that a worker of the first release would refuse or ignore, if the job uses any."""
        data = self.model_dump(mode="json")
        used = [path for path in _NEWER_FIELDS if _at(data, path) is not None]
        used += ["training.optimizer"] * (self.training.optimizer not in ("adamw", "adam", "sgd", "adafactor"))
        used += ["search.launcher"] * (self.search.launcher not in PLAIN_LAUNCHERS)
        used += ["search.prove"] * ("loading" in self.search.prove)
        return next(iter(used), None)

    def lengths(self, *, typical: bool) -> tuple[int, int]:
        """Return the length of a sample's input, and of an encoder-decoder's output."""
        training = self.training
        source = (typical and training.typical_seq_len) or training.seq_len
        return source, max((training.target_seq_len or training.seq_len) * source // training.seq_len, 1)

    def sample_tokens(self, encoder_decoder: bool) -> int:
        """Return what one timed sample counts for in tokens/s."""
        source, target = self.lengths(typical=True)
        return source + target if encoder_decoder else source * self.sequences_per_sample

    def changed(self, section: str, **values: Any) -> "Job":
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def on_default_device(self, device: Device) -> "Job":
        return self if "device" in self.hardware.model_fields_set else self.changed("hardware", device=device)

    def assumed(self, default_device: Device) -> dict[str, Any]:
        """Return every default that this job leaves to Autotune, by its path."""
        resolved = self.on_default_device(default_device)
        defaults: dict[str, Any] = {"training.precision": resolved.precision} if self.training.precision is None else {}
        if "evaluation" in self.search.prove and "eval_micro_batch" not in self.training.model_fields_set:
            defaults["training.eval_micro_batch"] = self.training.eval_micro_batch
        sections: dict[str, BaseModel | None] = {
            "model.lora": self.model.lora,
            "training": self.training,
            "hardware": self.hardware,
            "search": self.search,
        }
        for path, section in sections.items():
            for name, value in section.model_dump(mode="json").items() if section else ():
                if section and name not in section.model_fields_set and value is not None and name != "space":
                    defaults[f"{path}.{name}"] = default_device if name == "device" else value
        return defaults
