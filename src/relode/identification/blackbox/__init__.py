"""Fits that choose their own form: a linear ODE, a few terms, or a network."""
