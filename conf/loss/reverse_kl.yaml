# For distill.py: KL(student || teacher), which keeps to what the teacher finds likely.
name: reverse_kl
