# Put sequences end to end, with no padding.
name: packed
