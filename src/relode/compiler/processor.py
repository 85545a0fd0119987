"""What the code generator, and the choice between it and PyTorch, need to know of this processor."""

import platform
from functools import cache

import torch

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_IS_ARM = platform.machine().lower() in ("arm64", "aarch64")
# The vector registers, and the bytes in each.
REGISTERS = 32 if _HAS_AVX512 or _IS_ARM else 16
REGISTER_BYTES = 64 if _HAS_AVX512 else 16 if _IS_ARM else 32
LINE = 64  # the bytes in a line of the cache


@cache
def pytorch_multiplies_at_full_speed() -> bool:
    """Its matrix products are Intel's library, which uses under half of an AMD processor's AVX-512."""
    from llvmlite.binding import get_host_cpu_name

    is_amd = get_host_cpu_name().startswith("znver")
    return not (is_amd and _HAS_AVX512 and torch.backends.mkl.is_available())
