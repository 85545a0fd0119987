# @package _global_
defaults:
  - override /field: mlp
model:
  kind: plan
  levels: null
