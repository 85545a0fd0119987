"""What the code generator needs of Numba beyond its public interface, so that both compile for the same processor."""

from numba.core.codegen import get_host_cpu_features

__all__ = ["get_host_cpu_features"]
