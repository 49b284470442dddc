# @package _global_
# Your own tools. Set `env.path` to a file with `tools = [functions]`, or with a class `Environment` as in
# TRL. Unless you choose a dataset, its `reset` returns each episode's prompt.
defaults:
  - override /data: env

env:
  name: tools
  concurrency: ${by_engine:256,1024}  # with vLLM, the episodes of several steps may run at once
