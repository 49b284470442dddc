"""The numerical core: attention and recurrences over packed rows, the fused head, and compilation.

`select_kernels.py` picks among the implementations at start-up, after checking each on the loaded model.
"""
