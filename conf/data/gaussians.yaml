# @package _global_
# It brings model=flow.
data:
  kind: gaussians
  points: null
  batch_size: null
