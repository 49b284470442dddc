# Train LoRA adapters. Unless you set `optimizer.lr`, it becomes ten times the recipe's default.
rank: 16
alpha: 32
target_modules: all-linear
modules_to_save: []
