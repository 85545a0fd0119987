# @package _global_
# The control problem in corridor.ode. It brings model=policy.
data:
  kind: corridor
  batch_size: null
