# Your own function. Set reward.path to a file that defines reward(prompt, completion, **row).
weights:
  file: 1.0
