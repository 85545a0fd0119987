# @package _global_
defaults:
  - override /field: mlp
data:
  kind: cubic
  points: 30
  end: 1.5
