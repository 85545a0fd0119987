"""Gauss-Newton and multiple shooting."""
