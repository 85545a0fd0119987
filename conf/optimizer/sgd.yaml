kind: sgd
lr: null
schedule: cosine  # or constant
momentum: 0.9
