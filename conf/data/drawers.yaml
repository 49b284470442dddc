# The games of env=drawers, generated from `seed`.
source: drawers
