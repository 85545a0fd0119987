"""A right-hand side as a graph of operations on one sample, with its derivatives."""
