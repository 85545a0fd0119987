# @package _global_
# The control problem in pendulum.ode. It brings model=policy.
data:
  kind: pendulum
  batch_size: null
