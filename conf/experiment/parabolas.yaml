# @package _global_
# The hand-set net of depth 4 beside x(1 − x) and x².
defaults:
  - override /model: square
study: parabolas
model:
  depth: 4
