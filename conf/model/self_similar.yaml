# @package _global_
defaults:
  - override /solver: null
  - override /gradient: null
  - override /field: null
  - override /data: function
  - override /optimizer: null
model:
  kind: self_similar
  # fₙ₊₁(x) = source(x) + Σₖ weights[k]·fₙ(maps[k](x)). Piecewise linear functions are lists of [x, y] knots.
  depth: 4  # the level n
  source: [[0, 0], [0.5, 0.25], [1, 0]]
  weights: [0.4, -0.3]
  maps:
    - [[0, 0], [0.5, 1], [1, 0]]
    - [[0, 0], [0.25, 1], [1, 0]]
  form: wide  # or deep: which of the two nets is saved
