"""Makes an op of a kernel, its PyTorch reference and an example: all that `compare` is given.

`subjects` finds those three, also in the files of `kernelbench` and `definitions`. `arguments` and `modules` flatten an
example into named tensors, `domains` and `values` vary them, `declaration` makes the op, and `space` picks its cases.
"""
