# @package _global_
# Discs and rectangles under heavy noise, labelled pixel by pixel.
defaults:
  - override /field: conv
  - override /data: shapes
