"""Radau IIA of order 5: the implicit method for stiff problems (Hairer and Wanner, Solving ODEs II, IV.8)."""

import numpy as np

from relode.ode.methods.tableaus import Tableau

_ROOT = 6**0.5
NODES = np.array([(4 - _ROOT) / 10, (4 + _ROOT) / 10, 1.0])
# Collocation: row i integrates the polynomial through the three stages' slopes from 0 to node i.
MATRIX = (NODES[:, None] ** np.arange(1, 4) / np.arange(1, 4)) @ np.linalg.inv(NODES[:, None] ** np.arange(3))
# With the stages' increments Z, the error is (EIGENVALUE/h − J)⁻¹(f(y) + ERROR·Z/h), which stays bounded when stiff.
EIGENVALUE = 3 + 3 ** (2 / 3) - 3 ** (1 / 3)
ERROR = np.array([-13 - 7 * _ROOT, -13 + 7 * _ROOT, -1]) / 3
ERROR_ORDER = 4  # the estimate falls with this power of the step
MOST_COUPLED = 1000  # entries of the state that may act on each other, since the matrices are dense
# Newton's corrections are judged by the size of their entry, plus this share of the largest entry's.
SMALLEST_SIZE = 1e-6
# `solve` iterates until this share of the digits is right, so that the result is smooth and its gradient exact.
DIGITS = 7 / 8
# A correction that is this share of the one before it has met round-off, or will not converge.
SLOW = 0.7
TABLEAU = Tableau(ERROR_ORDER, (0, *NODES.tolist()), (), error=(1,), is_implicit=True)
