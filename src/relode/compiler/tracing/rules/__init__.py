"""PyTorch's functions in terms of the graph. Importing the modules fills the table."""

from relode.compiler.tracing.rules import arrays, elementwise, graphs, indexing
from relode.compiler.tracing.rules.moves import CASTS, FILLS, MOVING, filled
from relode.compiler.tracing.rules.table import LOGICAL, RULES

__all__ = [
    "CASTS",
    "FILLS",
    "LOGICAL",
    "MOVING",
    "RULES",
    "arrays",
    "elementwise",
    "filled",
    "graphs",
    "indexing",
]
