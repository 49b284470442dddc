# Decay the learning rate linearly, towards `scheduler.final_fraction` of its peak.
name: linear
