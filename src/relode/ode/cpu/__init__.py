"""The kernels: a field's graph as machine code, run by steppers that are compiled once for all fields."""
