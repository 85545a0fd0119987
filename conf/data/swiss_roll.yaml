# @package _global_
data:
  kind: swiss_roll
  points: 513
  batch_size: null
