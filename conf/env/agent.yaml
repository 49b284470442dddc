# @package _global_
# Your own agent, which calls the model through an OpenAI-compatible endpoint. Set `env.path` to a file with a
# function `run(base_url, api_key, ...)`. Unless you choose a dataset, it makes its own task from `seed`.
defaults:
  - override /data: env

env:
  name: agent
  max_turns: 100
  timeout: 600.0  # for a whole episode
  max_failed: 0.5
  concurrency: ${by_engine:256,1024}  # with vLLM, the episodes of several steps may run at once
