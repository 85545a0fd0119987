# @package _global_
# The block bidiagonal system whose solution is the Jacobian of a small ResNet.
study: sensitivity_pattern
solver:
  steps: 8
