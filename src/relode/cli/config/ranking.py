"""By which metric runs are compared, which way is better, and what else the table shows."""

from typing import Annotated, Any, Literal

from omegaconf import ListConfig
from pydantic import BeforeValidator, Field, ValidationError

from relode.errors import InputError
from relode.options import Options, invalid, listed

# Unless a metric is named, the first of these that any run has picks the best. No held-out test score does:
# test/max_error is reached only by the hand-set nets, whose error is measured over their whole interval.
DECISIVE = (
    *("val/accuracy", "val/iou", "val/rmse", "val/loss", "val_loss", "val/nll", "nominal/cost"),
    *("gradcheck/relative_error", "aic", "train/loss", "train_loss", "test/max_error"),
)
# Unless columns are named, the table shows beside it the first of each of these lists that any run has.
BESIDE = (
    (
        "test/iou",
        "test/accuracy",
        "test/rmse",
        "test/max_error",
        "train/rmse",
        "gradcheck/order",
        "test/nll",
        "test/cost",
    ),
    ("fit_seconds",),
)


class Ranking(Options):
    metric: str | None = None
    metric_mode: Literal["min", "max"] | None = None
    columns: Annotated[list[str], BeforeValidator(listed), Field(min_length=1)] | None = None

    def after(self, sweep: dict[str, Any]) -> "Ranking":
        """With what it leaves open taken from a sweep's own record. That one's direction is of its own metric."""
        metric = sweep.get("metric") if isinstance(sweep.get("metric"), str) else None
        mode = {"maximize": "max", "minimize": "min"}.get(
            str(sweep.get("direction")), sweep.get("metric_mode")
        )
        return read_ranking(
            metric=self.metric or metric,
            metric_mode=self.metric_mode or (mode if self.metric in (None, metric) else None),
            columns=self.columns or sweep.get("columns"),
        )


def read_ranking(metric: Any, metric_mode: Any, columns: Any) -> Ranking:
    try:
        listing = list(columns) if isinstance(columns, ListConfig) else columns
        return Ranking(metric=metric, metric_mode=metric_mode, columns=listing)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(invalid(str(first["loc"][0]), first)) from None


def is_maximised(metric: str, mode: str | None) -> bool:
    return mode == "max" if mode else metric.endswith(("accuracy", "iou", "coverage", "/acc", "_acc"))
