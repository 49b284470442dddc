# @package _global_
# Your own multi-turn game. Set `env.path` to a file whose class `Environment` has `reset(**row)` and
# `step(reply)`. Unless you choose a dataset, `reset` returns each episode's prompt.
defaults:
  - override /data: env

env:
  name: text
  concurrency: ${by_engine:256,1024}  # with vLLM, the episodes of several steps may run at once
