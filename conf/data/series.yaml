# @package _global_
defaults:
  - override /field: mlp
data:
  kind: series
  path: null
  time: null
  dt: null
  inputs: null
  outputs: null
  group: null
  where: null
  long: null
  hold: null
  residuals: null
  saturation: null
  outliers: null
  delay: null
  test_fraction: null  # 0.2, but 0 for field=equations
