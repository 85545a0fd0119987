kind: lbfgs
lr: null
