# @package _global_
# A built-in toy dataset of arithmetic word problems, generated from `seed`. For SFT, its dialogues call a
# calculator tool.
defaults:
  - override /reward: math

data:
  source: calculator
