# The built-in games that `env=drawers` plays, generated from `seed`.
source: drawers
