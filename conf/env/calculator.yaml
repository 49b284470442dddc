# @package _global_
# A built-in tool, for word problems. `sft.py data=calculator` teaches a small model to call it.
defaults:
  - override /data: calculator

env:
  name: tools
  path: builtin:calculator
  max_turns: 3  # a call, a second try, and the answer
data:
  size: ${default:120,{calculator:80}}  # 20 steps
