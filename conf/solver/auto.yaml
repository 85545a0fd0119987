# leapfrog for the Hamiltonian field, rk4 for a flow and for fitting an ODE or a function, dopri5 for control and for
# a model of your own, and otherwise euler.
kind: auto
steps: null
max_step: null
