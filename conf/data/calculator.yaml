# @package _global_
# A built-in task of arithmetic word problems, generated from `seed`. For SFT, its dialogues call the
# calculator tool.
defaults:
  - override /reward: math

data:
  source: calculator
