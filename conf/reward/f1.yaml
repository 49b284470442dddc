# The word overlap between the completion and the row's answer, from 0 to 1.
weights:
  f1: 1.0
