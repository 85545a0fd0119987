# @package _global_
# Onken and Ruthotto (2020): one flow, trained through RK4's steps, by the adjoint of dopri5, and with too few steps.
defaults:
  - override /data: gaussians
  - override /model: flow
study: flow_study
