# @package _global_
# The hand-set net against nets trained from each start, over depths and seeds.
defaults:
  - override /model: width3
study: trained_by_start
model:
  depth: 6
