action: train
seed: 0
backend: auto
optimizer:
  kind: auto
solver:
  kind: rk4
gradient:
  kind: adjoint
field:
  kind: mlp
data:
  kind: cubic
  points: 5
  end: 1.5
model:
  kind: resnet
trainer:
  max_steps: 8
