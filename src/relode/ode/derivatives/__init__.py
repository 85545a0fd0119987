"""Jacobians of a discrete solve, and what they say about its stability."""
