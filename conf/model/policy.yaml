# @package _global_
defaults:
  - override /field: mlp
model:
  kind: policy
  levels: null
