"""What a run sets for its whole process."""

from collections.abc import Iterator
from contextlib import contextmanager

from relode.cli.config.settings import Settings


@contextmanager
def own_torch_state(settings: Settings) -> Iterator[None]:
    """What a run sets for the whole process does not reach the next job of a sweep.

    Constants that a model builds get all their digits only if the default dtype is set first.
    """
    import torch

    dtype, threads = torch.get_default_dtype(), torch.get_num_threads()
    deterministic = torch.are_deterministic_algorithms_enabled()
    torch.set_default_dtype(torch.float32 if settings.trainer.is_float32 else torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(dtype)
        # Setting either has a cost, even to the value that it has.
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        if torch.are_deterministic_algorithms_enabled() != deterministic:
            torch.use_deterministic_algorithms(deterministic)
