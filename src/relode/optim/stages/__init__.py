"""Training as a sequence of stages, each the minimisation of one objective."""
