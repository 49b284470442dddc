# @package _global_
# Your own game. Set env.path to a file whose class Environment has reset(**row) and step(reply).
# Unless you choose other data, `reset` gives each task.
defaults:
  - override /data: env

env:
  name: text
  concurrency: ${default:256,{vllm:1024}}  # with vLLM, several steps' episodes may be in play
