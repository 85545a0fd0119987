kind: adjoint
# The backward solve; null follows the forward one.
solver: null
steps: null
rtol: null
atol: null
# Log the error against the direct gradient every so many steps.
monitor: null
