# @package _global_
defaults:
  - override /field: conv
data:
  kind: shapes
  points: 1024
  task: null
  validation_fraction: 0
  batch_size: null
