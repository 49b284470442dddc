# 1 if the completion equals the row's answer, ignoring case, spacing and a final full stop.
weights:
  exact: 1.0
