kind: dopri5
rtol: 1.0e-6
atol: 1.0e-8
max_step: null
budget: null
per_sample: null
