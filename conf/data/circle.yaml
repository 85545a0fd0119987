# @package _global_
data:
  kind: circle
  points: 2000
  batch_size: null
