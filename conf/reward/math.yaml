# 1 if the completion's final answer equals the row's, as judged by math-verify.
weights:
  math: 1.0
