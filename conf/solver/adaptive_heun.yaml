kind: adaptive_heun
rtol: 1.0e-3
atol: 1.0e-5
max_step: null
budget: null
per_sample: null
