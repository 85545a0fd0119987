kind: hamiltonian
width: null
nodes: null
horizon: null
activation: null
control: null
