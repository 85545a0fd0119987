# @package _global_
defaults:
  - override /solver: null
  - override /gradient: null
  - override /field: null
  - override /data: function
  - override /optimizer: null
model:
  kind: takagi
  depth: 20
  denominator: 2.0
