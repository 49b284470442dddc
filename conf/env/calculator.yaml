# @package _global_
# A built-in toy environment: a calculator tool for word problems. `padless sft data=calculator` teaches a
# small model to call it.
defaults:
  - override /data: calculator

env:
  name: tools
  path: builtin:calculator
  max_turns: 3  # a call, a second try, and the answer
data:
  size: ${default:120,{calculator:80}}  # 20 steps at the task's batch size
