# @package _global_
model:
  kind: resnet
  decay: null
  smoothness: null
  kinetic: null
  levels: null
  start: null
  blocks: null
  skip: null
  latent: null
  ensemble: null
  neural_term: null
  effort: null
