# @package _global_
# The circle at widths 2 and 3. A flow in the plane cannot free the inner class, but coarse steps can cheat.
study: widths
solver:
  steps: 8
field:
  horizon: 4.0
model:
  decay: 1.0e-4
