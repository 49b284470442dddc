# @package _global_
# Grade-school maths problems. Each answer is a worked solution that ends in "#### 18".
defaults:
  - override /reward: math

data:
  source: hub
  name: openai/gsm8k
  subset: main
  split: train
  eval_split: test
