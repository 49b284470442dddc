"""The numerical core: attention and recurrent layers on packed rows, and the fused LM head.

A packed row holds several sequences end to end, with a shared prefix stored once. The tokens that a sequence
adds to the row are its *segment*, and the spans that hold its earlier tokens are the segment's *ancestors*.
The *prefix cache* holds the keys and values of prefixes that one training microbatch computed and later ones
read.

`model/select_kernels.py` picks among the implementations at start-up, after checking each on the model.
"""
