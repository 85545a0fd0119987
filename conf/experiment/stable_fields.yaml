# @package _global_
# The plain layer beside the antisymmetric and the Hamiltonian field, on the Swiss roll.
defaults:
  - override /data: swiss_roll
study: stable_fields
