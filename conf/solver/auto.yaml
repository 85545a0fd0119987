# leapfrog for the Hamiltonian field, rk4 for fitting an ODE or a function, dopri5 for a model of your own, and
# otherwise euler.
kind: auto
steps: null
max_step: null
