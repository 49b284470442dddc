# Unless optimizer.lr is set, it becomes ten times the recipe's.
rank: 16
alpha: 32
target_modules: all-linear
modules_to_save: []
