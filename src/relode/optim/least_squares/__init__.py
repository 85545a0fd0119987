"""Gauss-Newton with damping, the linear algebra of its steps, and multiple shooting."""
