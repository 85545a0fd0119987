kind: adam
lr: null
schedule: cosine  # or constant
