# Word overlap with the row's answer, from 0 to 1.
weights:
  f1: 1.0
