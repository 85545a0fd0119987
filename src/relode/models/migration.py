"""Checkpoints of earlier formats, brought to today's as they are read. No other code knows those formats' models."""

from typing import Any

import torch

# Of format 2: the horizons at which a series' error is known, and the training states that a member keeps beside the
# extremes.
HORIZONS, POINTS = 24, 128
# Versions of the search: that of the first release with format 3, and any before it.
FIRST_SEARCH, NO_SEARCH_OF_TODAY = 1, 0


def migrate(content: dict[str, Any]) -> None:
    """In place. The `format` stays that of the file, for what depends on the defaults of its release."""
    if content["format"] > 2 or content["kind"] not in ("series", "equations"):
        return
    spec = content["spec"]
    # Only typed equations with counted steps have the stages that they had.
    can_go_on = content["kind"] == "equations" and spec["facts"].get("limited")
    if content["format"] == 1 and content["kind"] == "series":
        _series_from_format_1(spec, content["state"])
    facts = spec["facts"]
    facts.setdefault("gap", None)  # Typed equations of format 1 have none.
    facts["group"] = [] if facts["group"] is None else [facts["group"]]
    facts["holds"] = [spec.pop("hold")] * len(facts["inputs"])
    facts["search_version"] = FIRST_SEARCH if can_go_on else NO_SEARCH_OF_TODAY
    if content["kind"] == "series":
        del spec["outputs"], spec["inputs"]
        spec["safe_step"] = spec.pop("step")
    else:
        content["state"]["noise"] = content["state"]["noise"].repeat(len(spec["labels"]), 1)


def _series_from_format_1(spec: dict[str, Any], state: dict[str, torch.Tensor]) -> None:
    """It has one error for all horizons. Its centre, and a deviation to each side, stand in for the training states."""
    spec["facts"]["gap"] = spec["step"] * spec["units"]["time"]
    spec["growth"], spec["knows_ranges"] = [state["error"].tolist()] * HORIZONS, False
    for member in range(spec["members"]):
        centre = state[f"members.{member}.centre"]
        steps = torch.eye(len(centre), dtype=centre.dtype)
        points = torch.cat([centre[None], centre + steps, centre - steps])
        state[f"members.{member}.points"] = points[torch.arange(POINTS + 2 * len(centre)) % len(points)]
