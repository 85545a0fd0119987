# @package _global_
# Constant, piecewise constant, piecewise linear and polynomial weights θ(t), kept smooth.
defaults:
  - override /solver: midpoint
study: controls
model:
  smoothness: 1.0e-6
