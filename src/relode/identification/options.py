"""What a user can say about a series and its model. Nothing here loads PyTorch."""

from typing import Annotated, Literal

from pydantic import Field

from relode import limits
from relode.options import Column, Columns, NotNegative, Options, Positive, Share, Whole, listed


def usual_test_fraction(is_typed: bool) -> float:
    """Records that equations are fitted to are short, so none of their rows is held out unless that is asked for."""
    return 0.0 if is_typed else 0.2


class RecordOptions(Options):
    time: Column | list[Column] | None = None
    dt: Positive | None = None
    inputs: Columns | None = None
    outputs: Columns | None = None
    group: Column | None = None
    hold: Literal["zoh", "linear", "cubic"] | None = None
    residuals: Literal["scaled", "raw", "log"] | None = None
    saturation: bool | None = None
    outliers: bool | None = None
    delay: NotNegative | list[NotNegative] | None = None
    test_fraction: Share | None = None

    @property
    def time_columns(self) -> list[int | str]:
        return [] if self.time is None else listed(self.time)


class EnsembleOptions(Options):
    decay: NotNegative | None = None
    latent: Annotated[Whole, Field(ge=0, le=limits.LATENT)] | None = None
    ensemble: Annotated[Whole, Field(ge=1, le=limits.MEMBERS)] | None = None
    neural_term: bool | None = None
