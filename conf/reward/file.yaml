# Your own function. Set `reward.path` to a file that defines `reward(prompt, completion, **row)`. To call
# functions written for TRL or verl, list them in `reward.functions`.
weights:
  file: 1.0
