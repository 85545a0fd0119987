"""The table of estimates, from a fit's metrics. Nothing here loads PyTorch."""

from typing import Any

# Each column's heading, and the key of its cell for one unknown.
COLUMNS = {
    "estimate": "parameters/{}",
    "standard_error": "standard_error/{}",
    "robust_error": "robust_error/{}",
    "low": "interval/{}/low",
    "high": "interval/{}/high",
}
TABULATED = (*(key.partition("{")[0] for key in COLUMNS.values()), "correlation/")
MOST_SHOWN = 60  # rows


def estimate_rows(metrics: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The headings and the cells that a reader sees."""
    names = [key.removeprefix("parameters/") for key in metrics if key.startswith("parameters/")]
    is_robust = any(key.startswith("robust_error/") for key in metrics)
    columns = {heading: key for heading, key in COLUMNS.items() if is_robust or heading != "robust_error"}
    rows = [
        [name, *(_cell(heading, metrics.get(key.format(name))) for heading, key in columns.items())]
        for name in names[:MOST_SHOWN]
    ]
    rows += [[f"… and {len(names) - MOST_SHOWN:,} more", *[""] * len(columns)]] * (len(names) > MOST_SHOWN)
    return ["", *(f"95 % {x}" if x in ("low", "high") else x.replace("_", " ") for x in columns)], rows


def _cell(heading: str, value: float | None) -> str:
    if value is None:
        return {"low": "-inf", "high": "inf"}.get(heading, "undetermined")
    return (
        f"{value:.3g}"
        if heading.endswith("error")
        else f"{value:.6g}"
        if heading == "estimate"
        else f"{value:.5g}"
    )
