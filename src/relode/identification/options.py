"""What a user can say about a series and its model. Nothing here loads PyTorch."""

from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field

from relode import limits
from relode.options import Column, Columns, NotNegative, Options, Positive, Share, Whole, listed

Hold = Literal["zoh", "linear", "cubic"]


def _zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except (LookupError, ValueError, OSError):
        raise ValueError("it is no time zone, such as Europe/Berlin, America/New_York or UTC") from None


def usual_test_fraction(is_typed: bool) -> float:
    """Records that equations are fitted to are short, so none of their rows is held out unless that is asked for."""
    return 0.0 if is_typed else 0.2


class RecordOptions(Options):
    time: Column | list[Column] | None = None
    dt: Positive | None = None
    inputs: Columns | None = None
    outputs: Columns | None = None
    group: Column | list[Column] | None = None
    where: str | None = None
    long: Annotated[list[Column], Field(min_length=2, max_length=2)] | None = None
    timezone: Annotated[str, AfterValidator(_zone)] | None = None
    hold: Hold | list[Hold] | None = None
    residuals: Literal["scaled", "raw", "log"] | None = None
    saturation: bool | None = None
    outliers: bool | None = None
    delay: NotNegative | list[NotNegative] | None = None
    test_fraction: Share | None = None

    @property
    def time_columns(self) -> list[int | str]:
        return [] if self.time is None else listed(self.time)

    @property
    def group_columns(self) -> list[int | str]:
        return [] if self.group is None else listed(self.group)


class EnsembleOptions(Options):
    decay: NotNegative | None = None
    latent: Annotated[Whole, Field(ge=0, le=limits.LATENT)] | None = None
    ensemble: Annotated[Whole, Field(ge=1, le=limits.MEMBERS)] | None = None
    neural_term: bool | None = None
    effort: Annotated[Positive, Field(le=limits.EFFORT)] | None = None
