# leapfrog for the Hamiltonian field, rk4 for fitting an ODE or a function, and otherwise euler.
kind: auto
steps: null
max_step: null
