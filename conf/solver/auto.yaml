# leapfrog for the Hamiltonian field, rk4 for fitting an ODE, and otherwise euler.
kind: auto
steps: null
max_step: null
