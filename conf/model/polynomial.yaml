# @package _global_
defaults:
  - override /solver: null
  - override /gradient: null
  - override /field: null
  - override /data: function
  - override /optimizer: null
model:
  kind: polynomial
  tolerance: 1.0e-6
