# @package _global_
data:
  kind: table
  path: null
  target: null
  inputs: null
  task: null
  test_fraction: 0.2
  batch_size: null
