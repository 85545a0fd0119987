# @package _global_
# Three blocks of changing width: a ResNet, and the classical network that has P = 0 within them.
study: propagation
solver:
  steps: 3
model:
  blocks: [3, 6, 2]
