# Your own function. Set reward.path to a file that defines reward(prompt, completion, **row),
# and reward.functions=[...] to name others in it, such as TRL's or verl's.
weights:
  file: 1.0
