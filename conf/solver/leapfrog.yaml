kind: leapfrog
steps: null
max_step: null
