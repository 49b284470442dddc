# For distill.py: KL(student, teacher), which keeps the student to what the teacher finds likely.
name: reverse_kl
