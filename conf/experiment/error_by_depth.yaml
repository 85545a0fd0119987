# @package _global_
# The hand-set net's error against its depth, down to round-off.
defaults:
  - override /model: square
study: error_by_depth
model:
  depth: 28
