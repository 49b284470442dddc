# For dpo.py: robust DPO (arXiv 2403.00409), which is unbiased if `loss.label_smoothing` of the preferences
# are flipped.
name: robust
beta: 0.1
label_smoothing: 0.1
