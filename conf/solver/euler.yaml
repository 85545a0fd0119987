kind: euler
steps: null
max_step: null
