# @package _global_
# The circle with and without a cost on the speed of the paths. Straighter paths need fewer steps.
defaults:
  - override /optimizer: lbfgs
  - override /field: mlp
study: straight_paths
solver:
  steps: 32
field:
  nodes: 4
model:
  kinetic: 0.03
trainer:
  max_steps: 600
