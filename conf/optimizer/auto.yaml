# Gauss-Newton or a first-order method, whichever suits the task. A learning rate brings Adam.
kind: auto
lr: null
