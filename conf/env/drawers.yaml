# @package _global_
# A built-in game: say which drawer holds a paper, then name the city on the paper that the drawer gave.
defaults:
  - override /data: drawers

env:
  name: text
  path: builtin:drawers
  max_turns: 2
