"""The table of estimates, from a fit's metrics. Nothing here loads PyTorch."""

from typing import Any

PARAMETERS, CORRELATIONS = "parameters.csv", "correlations.csv"
# Each column's heading, and the key of its cell for one unknown, and for a quantity that is derived from unknowns.
COLUMNS = {
    "estimate": "parameters/{}",
    "standard_error": "standard_error/{}",
    "robust_error": "robust_error/{}",
    "low": "interval/{}/low",
    "high": "interval/{}/high",
}
DERIVED = COLUMNS | {"estimate": "derived/{}", "standard_error": "derived_error/{}"}
MOST_SHOWN = 60  # rows of unknowns


def is_tabulated(key: str, value: Any) -> bool:
    starts = (
        *(pattern.partition("{")[0] for pattern in (*COLUMNS.values(), *DERIVED.values())),
        "correlation/",
    )
    return key.startswith(starts) and _is_number(value)


def estimate_rows(metrics: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The headings and the cells that a reader sees. There are no rows unless the run has estimated unknowns."""
    numbers = {key: value for key, value in metrics.items() if _is_number(value)} if "aic" in metrics else {}
    is_robust = any(key.startswith("robust_error/") for key in numbers)
    headings = [heading for heading in COLUMNS if is_robust or heading != "robust_error"]

    def rows_of(keys: dict[str, str]) -> list[list[str]]:
        start = keys["estimate"].format("")
        names = [key.removeprefix(start) for key in numbers if key.startswith(start)]
        return [[name, *(_cell(x, numbers.get(keys[x].format(name))) for x in headings)] for name in names]

    rows = rows_of(COLUMNS)
    if len(rows) > MOST_SHOWN:
        rows[MOST_SHOWN:] = [[f"… and {len(rows) - MOST_SHOWN:,} more", *[""] * len(headings)]]
    titles = [f"95 % {x}" if x in ("low", "high") else x.replace("_", " ") for x in headings]
    return ["", *titles], rows + rows_of(DERIVED)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _cell(heading: str, value: float | None) -> str:
    if value is None:
        return {"low": "-inf", "high": "inf", "robust_error": ""}.get(heading, "undetermined")
    digits = 3 if heading.endswith("error") else 6 if heading == "estimate" else 5
    return f"{value:.{digits}g}"
