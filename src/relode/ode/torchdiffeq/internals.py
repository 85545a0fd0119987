"""What torchdiffeq offers only under private names. tests/test_internals.py says when one has moved."""

from torch import Tensor, nn


def adjoint_parameters(module: nn.Module) -> tuple[Tensor, ...]:
    """Those that torchdiffeq's adjoint takes by default."""
    if getattr(module, "_is_replica", False):  # under DataParallel they are plain attributes
        from torchdiffeq._impl.adjoint import find_parameters

        return tuple(find_parameters(module))
    return tuple(module.parameters())
