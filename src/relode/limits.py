"""Sizes past which relode refuses at once, instead of running out of time or memory."""

from relode.errors import InputError

STEPS = 100_000  # between two output times
GRID = 50_000_000  # steps of one solve, counted for each trajectory that has times of its own
NODES = 4096
WIDTH = 4096
LAYERS = 64
WEIGHTS = 100_000_000
POINTS = 10_000_000
TRAINING_STEPS = 100_000_000
BATCHES = 1_000_000  # in a loader that does not tell its length
MEMBERS = 100
EFFORT = 1000  # times the usual work of a fit without equations: about a day
LATENT = 32
DENSITY_COLUMNS = 256
PLAN_VALUES = 1024  # nodes × controls: each candidate plan keeps a square matrix of that side
JACOBIAN = 2**27  # entries of a dense Jacobian: 1 GiB in float64
ACTIVATIONS = 2**30  # numbers that backpropagation through one batch keeps: 8 GiB in float64
# Typed equations. The kernels keep dense Jacobians, whose cost grows with the square of the states.
STATES, UNKNOWNS, NETS = 100, 200, 8
DOSES = 1_000_000  # in a record, with those that ADDL repeats
EQUATION_TEXT, STATEMENT = 50_000, 4000  # characters
BRACKETS, NESTING = 50, 200


def check_count(name: str, value: object, most: int, least: int = 1) -> int:
    """`value`, if it is a whole number within the limits."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value.__index__() <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(value.__index__())
