# @package _global_
# Generated from `seed`: dialogues that call the calculator for SFT, and word problems for RL.
defaults:
  - override /reward: math

data:
  source: calculator
