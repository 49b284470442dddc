# For dpo.py: the hinge loss of SLiC-HF (arXiv 2305.10425), on DPO's log-ratios.
name: hinge
beta: 0.1
