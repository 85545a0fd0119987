kind: dopri8
rtol: 1.0e-7
atol: 1.0e-9
max_step: null
budget: null
per_sample: null
