overrides:
- data.points=60
- solver.steps=4
- gradient=direct,adjoint
- trainer.max_steps=4
jobs: 2
metric: null
direction: null
