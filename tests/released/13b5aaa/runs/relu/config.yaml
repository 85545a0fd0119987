action: train
seed: 0
backend: auto
data:
  kind: function
model:
  kind: square
  depth: 4
trainer: {}
