"""What the code generator needs of Numba beyond its public interface, so that both compile for the same processor."""

from llvmlite.binding import get_host_cpu_name
from numba.core import config
from numba.core.codegen import get_host_cpu_features


def target_processor() -> tuple[str, str]:
    """Its name and its features: this machine's, unless NUMBA_CPU_NAME and NUMBA_CPU_FEATURES give others."""
    name, features = config.CPU_NAME, config.CPU_FEATURES  # type: ignore[attr-defined]
    return name or get_host_cpu_name(), get_host_cpu_features() if features is None else features
