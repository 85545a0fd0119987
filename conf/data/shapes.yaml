# @package _global_
defaults:
  - override /field: conv
data:
  kind: shapes
  points: 1024
  task: null
  batch_size: null
