# @package _global_
# The circle with and without a cost on the speed of the paths. Straighter paths need fewer steps.
defaults:
  - override /optimizer: lbfgs
study: straight_paths
model:
  kinetic: 0.003
