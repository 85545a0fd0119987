# @package _global_
defaults:
  - override /solver: null
  - override /gradient: null
  - override /field: null
  - override /data: function
model:
  kind: width3
  depth: 5
  init: null  # tent, constructed or random; null trains from the first two and keeps the better
  loss: mse  # or max
