kind: rk4
steps: null
max_step: null
