"""Optimal control of typed problems, as plain LightningModules."""
