# @package _global_
defaults:
  - override /field: conv
data:
  kind: images
  path: null
  test_fraction: 0.2
  validation_fraction: 0
  batch_size: null
