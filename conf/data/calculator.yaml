# @package _global_
# Generated from `seed`: word problems, with dialogues that call the calculator for SFT.
defaults:
  - override /reward: math

data:
  source: calculator
