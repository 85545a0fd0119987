# @package _global_
# It brings model=flow.
data:
  kind: roll
  points: null
  batch_size: null
