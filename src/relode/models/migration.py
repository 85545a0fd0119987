"""Checkpoints of earlier formats, brought to today's as they are read. No other code knows those formats' models."""

from typing import Any

import torch

# Of format 2: the horizons at which a series' error is known, the training states that a member keeps beside the
# extremes, and the most columns that are not reduced.
HORIZONS, POINTS, MOST_OUTPUTS, MOST_INPUTS = 24, 128, 12, 16
# The versions of a search: that which formats 1 and 2 share with the first of format 3, and any before it.
FIRST_SEARCH, NO_SEARCH_OF_TODAY = 1, 0


def migrate(content: dict[str, Any]) -> None:
    """In place. The `format` stays that of the file, for what depends on the defaults of its release."""
    if content["format"] > 2 or content["kind"] not in ("series", "equations"):
        return
    spec, can_go_on = content["spec"], _can_go_on(content)
    if content["format"] == 1:
        _series_from_format_1(spec, content["state"])
    facts = spec["facts"]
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


def _can_go_on(content: dict[str, Any]) -> bool:
    """Whether the stored stages of a series are those that today's first search asks for."""
    spec, config = content["spec"], content["config"]
    is_limited = bool(spec["facts"].get("limited"))
    if content["kind"] == "equations":
        return is_limited
    if "rtol" in config["solver"] or config["gradient"]["kind"] == "adjoint":  # These had shorter windows.
        return False
    if spec["equations"] is not None:  # A user's module now ends with its inference.
        return is_limited
    if content["format"] == 2:
        return True
    is_wide = len(spec["outputs"]) > MOST_OUTPUTS or len(spec["inputs"]) > MOST_INPUTS
    return is_limited and not is_wide and config["model"].get("latent") is not None
