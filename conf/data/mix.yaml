# Several sources by name, each with a weight and its own columns, reward or environment:
#   +data.sources.math={path:math.csv,weight:2,reward:math}
source: mix
