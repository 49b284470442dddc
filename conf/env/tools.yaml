# @package _global_
# Your own tools. Set env.path to a file with `tools = [functions]`, or a class Environment as in TRL.
# Unless you choose other data, `reset` gives each task.
defaults:
  - override /data: env

env:
  name: tools
  concurrency: ${default:256,{vllm:1024}}  # with vLLM, several steps' episodes may be in play
