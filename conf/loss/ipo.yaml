# For dpo.py.
name: ipo
beta: 0.1
