# @package _global_
data:
  kind: function
  function: null
  coefficients: null
  interval: null
  points: null
