# Rows left-padded to the step's longest: the baseline.
name: global
