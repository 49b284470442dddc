# @package _global_
# The built-in task, generated from `seed`: name the city that a note mentions.
data:
  source: cities
rollout:
  max_new_tokens: 8
eval:
  every: 10
