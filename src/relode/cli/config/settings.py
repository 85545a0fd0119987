"""All settings of a run. The defaults are in conf/, and None follows the task."""

from typing import Annotated, Any, Literal

from pydantic import Field

from relode.cli.config.ranking import Ranking
from relode.data.options import SampleOptions
from relode.identification.options import EnsembleOptions, RecordOptions
from relode.keys import Flat, flattened
from relode.models.options import FieldOptions, GradientOptions, NetworkOptions, OdeOptions, SolverOptions
from relode.optim.options import OptimizerOptions
from relode.options import Column, Pluggable, Positive, Seed, Whole
from relode.relu.options import ReluOptions
from relode.training.options import TrainerOptions

# The groups in which a user's class may stand for a built-in option.
PLUGGABLE = ("field", "model", "data", "optimizer")
READING = ("header", "decimal", "date_format", "sheet", "encoding", "timezone")
USUAL_LOGGER = {"kind": "tensorboard"}


class DataSettings(SampleOptions, RecordOptions, Pluggable):
    end: Positive | None = None
    fitted: str | None = None
    header: bool | None = None
    decimal: str | None = None
    date_format: str | None = None
    sheet: Column | None = None
    encoding: str | None = None

    @property
    def is_the_users(self) -> bool:
        """Generated data follow from settings that cannot change, but their last bits differ between processors."""
        return bool(self.path) or self.kind in ("custom", "none") or ":" in (self.function or "")

    def reading(self) -> dict[str, Any]:
        """The arguments of `ReadOptions`."""
        return self.given(*READING)


class ModelSettings(NetworkOptions, EnsembleOptions, ReluOptions):
    pass


class Settings(Ranking):
    """A group that does not apply to the model, such as a ReLU net's solver, is of the kind "none"."""

    action: Literal["train", "gradcheck", "predict", "export", "report"] = "train"
    seed: Seed = 0
    backend: Literal["auto", "torch", "fused"] = "auto"
    resume: str | None = None
    study: str | None = None
    run: str | None = None
    input: str | None = None
    output: str | None = None
    warmup: Annotated[Whole, Field(ge=1)] | None = None
    trust: bool = False
    optimizer: OptimizerOptions = OptimizerOptions(kind="none")
    solver: SolverOptions = SolverOptions(kind="none")
    gradient: GradientOptions = GradientOptions(kind="direct")
    field: FieldOptions = FieldOptions(kind="none")
    data: DataSettings = DataSettings(kind="none")
    model: ModelSettings
    trainer: TrainerOptions = TrainerOptions()
    logger: dict[str, Any] = USUAL_LOGGER
    callbacks: dict[str, Any] = Field(default={})

    @property
    def ode(self) -> OdeOptions:
        return OdeOptions(self.field, self.solver, self.gradient, self.backend)

    def stored(self) -> dict[str, Any]:
        """What a run keeps: the settings that were made, laid out as in conf/, but no trust or resumption."""
        usual = {
            group
            for group in ("logger", "callbacks")
            if getattr(self, group) == Settings.model_fields[group].default
        }
        absent = {group for group in ("solver", "data") if getattr(self, group).kind == "none"}
        absent |= {"gradient"} if "solver" in absent else set()
        stored = self.model_dump(
            exclude_none=True, exclude_unset=True, exclude={"trust", "resume", *usual, *absent}
        )
        for group in PLUGGABLE:
            if custom := getattr(self, group).custom:
                stored[group] = dict(custom)
        if self.optimizer.scheduler:
            stored["optimizer"]["scheduler"] = self.optimizer.scheduler
        return stored

    def flat(self) -> Flat:
        return flattened(self.stored())


def classes_in(group: str, keys: dict[str, Any]) -> list[dict[str, Any]]:
    """The logger or callbacks group holds one class, or several under names of their own."""
    if "_target_" in keys:
        return [{key: value for key, value in keys.items() if (group, key) != ("logger", "kind")}]
    return [
        value for name, value in keys.items() if value is not None and (group, name) != ("logger", "kind")
    ]
