# @package _global_
defaults:
  - override /field: mlp
model:
  kind: flow
  kinetic: null
  trace: null  # exact or hutchinson
trainer:
  precision: 32-true  # twice as fast. The data are still scaled in float64.
