# Left-pad every sequence to the longest in the step. This is the baseline for comparisons.
name: global
