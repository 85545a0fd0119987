"""The parts of a run that have random numbers of their own, which follow from the run's seed."""

from relode.training.lightning import seed_all

STREAMS = ("setup", "fit", "validate", "test", "epoch", "summary")


def seed_stream(seed: int, stream: str, *numbers: int) -> None:
    seed_all(seed, STREAMS.index(stream), *numbers)
