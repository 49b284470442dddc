# @package _global_
# A built-in toy dataset of pictures, drawn from `seed`. The model must name the colour of the smallest of four
# shapes.
defaults:
  - override /model: smolvlm_256m
  - override /reward: exact

data:
  source: shapes
