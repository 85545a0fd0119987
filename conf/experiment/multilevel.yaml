# @package _global_
# A 64-layer ResNet trained directly, and through ever finer levels.
study: multilevel
solver:
  steps: 64
field:
  nodes: 64
model:
  levels: 5
  smoothness: 1.0e-6
