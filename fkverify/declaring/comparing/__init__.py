"""Makes an op of a kernel, its PyTorch reference and an example: all that `compare` is given.

`subjects` finds those three, also in the files of `kernelbench` and `definitions`. `examples` and `inputs` make the
arguments, and `calls` calls both sides with them. `survey` watches the reference, to learn what may be varied.
`coverage` picks the cases around the example and `beyond` those that leave it, `filling` makes their values, and
`declaration` joins it all into an op.
"""
