# @package _global_
data:
  kind: peaks
  points: 5000
  task: null
  batch_size: null
