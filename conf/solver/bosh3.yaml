kind: bosh3
rtol: 1.0e-4
atol: 1.0e-6
max_step: null
budget: null
per_sample: null
