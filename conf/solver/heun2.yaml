kind: heun2
steps: null
max_step: null
