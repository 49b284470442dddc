# @package _global_
# Grade-school maths problems from the Hub. Each answer is a worked solution that ends like "#### 18".
defaults:
  - override /reward: math

data:
  source: hub
  name: openai/gsm8k
  subset: main
  split: train
  eval_split: test
