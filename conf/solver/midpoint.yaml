kind: midpoint
steps: null
max_step: null
