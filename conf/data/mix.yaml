# Several datasets by name, each with a weight and its own columns, reward or environment. Add one with
# `+data.sources.math={path:math.csv,weight:2,reward:math}`.
source: mix
