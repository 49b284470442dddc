# A built-in toy dataset, generated from `seed`: the prompts of the two-turn game `env=drawers`.
source: drawers
