"""Makes an op of a kernel, its PyTorch reference and an example: all that `compare` is given.

`subjects` finds those three, also in the files of `kernelbench` and `definitions`. `modules` names a module's tensors,
`domains` and `values` vary an example, `declaration` makes the op, and `coverage` picks its cases.
"""
