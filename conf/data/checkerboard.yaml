# @package _global_
# It brings model=flow.
data:
  kind: checkerboard
  points: null
  batch_size: null
