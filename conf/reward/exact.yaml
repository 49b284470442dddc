# 1 if the completion is the row's answer, apart from case, spacing and a final full stop.
weights:
  exact: 1.0
