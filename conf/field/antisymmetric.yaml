kind: antisymmetric
width: null
nodes: null
horizon: null
activation: null
control: null
damping: null
