"""Estimates of the unknowns of a given model, with their errors and intervals."""
