# For distill.py: KL(teacher || student), which covers all that the teacher might say.
name: forward_kl
