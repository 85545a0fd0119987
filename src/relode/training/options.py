"""The arguments of Lightning's Trainer, and why some are not the user's to set. Nothing here loads PyTorch."""

import math
import operator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool, StrictFloat, StrictInt

from relode import limits
from relode.options import Count, Options, Positive, Whole


def _unset(default: object) -> BeforeValidator:
    """Lightning's own way to write that an argument is left alone."""
    return BeforeValidator(lambda value: None if type(value) is not bool and value == default else value)


Natural = Annotated[Whole, Field(ge=0, le=limits.TRAINING_STEPS)]
Limit = Annotated[Natural | None, _unset(-1)]
Duration = Annotated[str, Field(pattern=r"^\d+:\d+:\d+:\d+$")]
# As in Lightning, a whole number counts batches, and a float is a share of them.
Batches = Annotated[StrictInt, Field(ge=0)] | Annotated[StrictFloat, Field(ge=0, le=1)]

# For each argument: the values that mean what relode does anyway, and why any other is refused.
FIXED: dict[str, tuple[tuple[Any, ...], str]] = {
    "callbacks": ((), "Callbacks are a group of their own: write +callbacks.NAME._target_=CLASS."),
    "default_root_dir": ((), "A run writes into its own folder. Name that with hydra.run.dir."),
    "plugins": ((), "relode supplies the precision, the checkpoint writer and the cluster environment."),
    "limit_predict_batches": ((1.0,), "action=predict applies a saved model without a Trainer."),
    "inference_mode": ((False,), "Scores and figures take Jacobians, which inference mode would make zero."),
    "barebones": ((False,), "It switches off self.log, through which a run reports its scores."),
    "model_registry": ((), "A run keeps its checkpoints in its folder, and uploads nothing."),
}
# The same for a task's stages, though a user's LightningModule takes any value.
FIXED_IN_STAGES: dict[str, tuple[tuple[Any, ...], str]] = {
    "num_nodes": ((1,), "Their ranks run on one machine. Use trainer.devices, or a Slurm sweep."),
    "use_distributed_sampler": ((False,), "Every rank draws the same batch and takes its share of it."),
    "sync_batchnorm": ((False,), "The ranks share their loss and gradient only, not a layer's statistics."),
    "strategy": (("auto", "ddp"), "Write ddp, which allows for unused parameters here."),
    "precision": (
        ("64-true", "32-true", "64", "32", 64, 32),
        "They train, score and save in one dtype, so write 64-true or 32-true.",
    ),
}
MOST_NODES = 4096


class TrainerOptions(Options):
    max_steps: Limit = None
    max_epochs: Limit = None
    min_steps: Natural | None = None
    min_epochs: Natural | None = None
    max_time: Duration | None = None
    accelerator: Literal["cpu", "gpu", "cuda", "auto"] | None = None
    devices: Annotated[Annotated[Whole, Field(ge=1, le=256)] | None, _unset("auto")] = None
    num_nodes: Annotated[Whole, Field(ge=1, le=MOST_NODES)] | None = None
    strategy: Literal["auto", "ddp", "ddp_find_unused_parameters_true"] | None = None
    sync_batchnorm: bool | None = None
    use_distributed_sampler: bool | None = None
    precision: Literal["64-true", "32-true", "64", "32", 64, 32, "bf16-mixed", "16-mixed"] | None = None
    fast_dev_run: StrictBool | Natural | None = None
    overfit_batches: Batches | None = None
    limit_train_batches: Batches | None = None
    limit_val_batches: Batches | None = None
    limit_test_batches: Batches | None = None
    val_check_interval: Annotated[Batches, Field(gt=0)] | Duration | None = None
    check_val_every_n_epoch: Count | None = None
    num_sanity_val_steps: Annotated[Whole, Field(ge=-1)] | None = None
    reload_dataloaders_every_n_epochs: Natural | None = None
    accumulate_grad_batches: Annotated[Count | None, _unset(1)] = None
    gradient_clip_val: Annotated[Positive | None, _unset(0)] = None
    gradient_clip_algorithm: Literal["norm", "value"] | None = None
    logger: bool | None = None
    log_every_n_steps: Count | None = None
    enable_autolog_hparams: bool | None = None
    enable_checkpointing: bool | None = None
    enable_progress_bar: bool | None = None
    enable_model_summary: bool | None = None
    deterministic: bool | Literal["warn"] | None = None
    benchmark: bool | None = None
    detect_anomaly: bool | None = None
    profiler: Literal["simple", "advanced", "pytorch"] | None = None

    @property
    def per_node(self) -> int:
        return self.devices or 1

    @property
    def nodes(self) -> int:
        return self.num_nodes or 1

    @property
    def ranks(self) -> int:
        return self.per_node * self.nodes

    @property
    def seconds(self) -> float:
        """Of `max_time`."""
        parts = map(int, (self.max_time or "").split(":"))
        return sum(map(operator.mul, parts, (86400, 3600, 60, 1))) if self.max_time else math.inf

    @property
    def precision_name(self) -> Any:
        name = str(self.precision or 64)
        return name if "-" in name else f"{name}-true"

    @property
    def is_float32(self) -> bool:
        """Of the weights, as it is in mixed precision too."""
        return self.precision_name != "64-true"

    def batch_limits(self) -> dict[str, int | float]:
        """The limits that Lightning will apply to the batches of each part."""
        parts = {part: getattr(self, f"limit_{part}_batches") for part in ("train", "val", "test")}
        if self.fast_dev_run:
            parts = dict.fromkeys(parts, int(self.fast_dev_run))
        if self.overfit_batches:
            parts |= {"train": self.overfit_batches, "val": self.overfit_batches}
        return {part: limit for part, limit in parts.items() if limit is not None}


@dataclass(frozen=True)
class Rank:
    """One process among `per_node` on each of `nodes` machines. They meet at the URL `rendezvous`."""

    local: int = 0
    per_node: int = 1
    node: int = 0
    nodes: int = 1
    rendezvous: str = "env://"

    @property
    def index(self) -> int:
        return self.node * self.per_node + self.local

    @property
    def size(self) -> int:
        return self.nodes * self.per_node
