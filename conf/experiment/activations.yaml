# @package _global_
# The three activations in each layer of the hand-set net.
defaults:
  - override /model: square
study: activations
model:
  depth: 4
