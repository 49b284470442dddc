# @package _global_
# A built-in two-turn game: say which drawer holds a paper, then name the city written on that paper.
defaults:
  - override /data: drawers

env:
  name: text
  path: builtin:drawers
  max_turns: 2
