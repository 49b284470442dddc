# For distill.py: KL(teacher, student), which makes the student cover everything that the teacher might say.
name: forward_kl
