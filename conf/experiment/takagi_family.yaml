# @package _global_
# The Takagi family, from the parabola to curves that are nowhere differentiable.
defaults:
  - override /model: takagi
study: takagi_family
model:
  depth: 20
