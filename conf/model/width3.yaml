# @package _global_
defaults:
  - override /solver: null
  - override /gradient: null
  - override /field: null
  - override /data: function
model:
  kind: width3
  depth: 5
  init: tent  # or constructed, random
  loss: mse  # or max
