# Decay the learning rate along a cosine, towards `scheduler.final_fraction` of its peak.
name: cosine
