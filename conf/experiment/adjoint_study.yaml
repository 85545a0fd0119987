# @package _global_
# Onken and Ruthotto (2020): the continuous adjoint, tight and loose, against backpropagation through RK4.
defaults:
  - override /optimizer: adam
  - override /field: mlp
  - override /data: cubic
study: adjoint_study
optimizer:
  lr: 0.1
  schedule: constant
