"""Fields, solvers, gradients and sensitivities."""
