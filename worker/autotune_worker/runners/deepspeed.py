"""DeepSpeed ZeRO, trained from the very JSON that is later downloaded, and driven as accelerate drives it."""

import copy
from typing import Any

import deepspeed
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.op_builder import (
    AsyncIOBuilder,
    CPUAdamBuilder,
    FusedAdamBuilder,
    PinMemoryBuilder,
    QuantizerBuilder,
)
from transformers.integrations import HfDeepSpeedConfig

from autotune.configs.paths import get, leaves
from autotune.knobs import Config
from autotune_worker.launch.rank import Rank
from autotune_worker.node.swap import uses_nvme
from autotune_worker.training.data import Batch
from autotune_worker.training.models import LEARNING_RATE, build_model, enable_checkpointing, make_optimizer
from autotune_worker.training.operators import load_operator, skip_cpu_collectives
from autotune_worker.training.runner import Runner, Setup


class DeepSpeedRunner(Runner):
    @classmethod
    def prepare(cls, config: Config, rank: Rank, engine_file: dict[str, Any] | None = None) -> None:
        file = engine_file or {}
        skip_cpu_collectives()
        for builder in _operators(config, file, rank):
            load_operator(builder(), rank)

    def __init__(self, setup: Setup) -> None:
        job, config = setup.job, setup.config
        deepspeed.init_distributed()
        if config.stage == 3 and setup.sharded_build and job.model.factory:
            with deepspeed.zero.Init(config_dict_or_path=copy.deepcopy(setup.engine_file)):
                self.model = build_model(job, setup.architecture)
        elif config.stage == 3 and setup.sharded_build:
            # While this object lives, transformers builds models under zero.Init.
            self._zero_init = HfDeepSpeedConfig(copy.deepcopy(setup.engine_file))
            self.model = build_model(job, setup.architecture)
        else:
            with setup.device:
                self.model = build_model(job, setup.architecture)
        if config.activation_checkpointing:
            enable_checkpointing(self.model)
        file = copy.deepcopy(setup.engine_file)
        if "optimizer" in file:
            # DeepSpeed makes the file's own optimizer, as it does its scheduler.
            given: dict[str, Any] = {
                "model_parameters": [each for each in self.model.parameters() if each.requires_grad]
            }
        else:
            optimizer = make_optimizer(job, self.model)
            if config.offload_optimizer and file.get("zero_force_ds_cpu_optimizer", True):
                # accelerate makes the same exchange for Trainer.
                adamw = job.training.optimizer == "adamw"
                trainable = optimizer.param_groups[0]["params"]
                groups = _decay_groups(trainable) if config.partly_offloaded else trainable
                optimizer = DeepSpeedCPUAdam(groups, lr=LEARNING_RATE, adamw_mode=adamw)
            given = {"optimizer": optimizer}
        self.engine, *_ = deepspeed.initialize(model=self.model, config=file, **given)
        self.trained = self.engine, self.engine.optimizer
        # In fp32 at stage 0, DeepSpeed clips without keeping the norm.
        self._keeps_norm = config.stage > 0 or job.precision != "fp32"

    def forward(self, batch: Batch, *, last: bool) -> torch.Tensor:
        self.engine.set_gradient_accumulation_boundary(last)
        loss: torch.Tensor = self.engine(**batch).loss
        return loss

    def backward(self, loss: torch.Tensor) -> None:
        self.engine.backward(loss)

    def step(self) -> tuple[bool, torch.Tensor | float | None]:
        if self._keeps_norm:
            self.engine.step()
            return self.engine.was_step_applied(), self.engine.get_global_grad_norm()
        norm = torch.nn.utils.get_total_norm([each.grad for each in self.model.parameters() if each.grad is not None])
        self.engine.step()
        return True, norm


def _decay_groups(parameters: list[Any]) -> list[dict[str, Any]]:
    """As Trainer splits them. A ratio counts sub-groups, so one more can leave one more on the device."""
    matrices = [len(getattr(each, "ds_shape", each.shape)) > 1 for each in parameters]
    groups = (
        [p for p, matrix in zip(parameters, matrices, strict=True) if matrix == decays] for decays in (True, False)
    )
    return [{"params": group} for group in groups if group]


def _operators(config: Config, file: dict[str, Any], rank: Rank) -> list[Any]:
    """The builders of what DeepSpeed would compile for this file."""
    if "optimizer" in file:
        adam = get(file, "optimizer.type").lower().startswith("adam") and not get(file, "optimizer.params.torch_adam")
    else:
        adam = config.offload_optimizer and file.get("zero_force_ds_cpu_optimizer", True)
    builders = [CPUAdamBuilder if config.offload_optimizer else FusedAdamBuilder] if adam else []
    quantises = any(value and ".zero_quantized_" in path for path, value in leaves(file))
    # Below stage 3, DeepSpeed uses host memory whatever the file says.
    builders += [PinMemoryBuilder, AsyncIOBuilder] * (uses_nvme(file) and config.stage == 3)
    return builders + [QuantizerBuilder] * (quantises and config.stage == 3 and rank.device == "cuda")
