# @package _global_
# A typed control problem. It brings model=policy. docs/control.md has the language.
data:
  kind: control
  path: null
  fitted: null
  batch_size: null
