"""The last layer and the loss in one: `linear_cross_entropy`.

The forward pass is one product. Its epilogue reduces each tile of fp32 logits to a maximum and a sum for each row, from
which the loss follows. The backward pass goes over the classes a range at a time. For each range it makes the logits'
gradient, adds its product with the weight to an fp32 d_input, and multiplies it with the input. That gives the range's
rows of the weight's gradient whole, so they are rounded once, and no fp32 copy of that gradient exists.

A range's logits can be computed again, which is a fourth product. To spare that, the forward pass keeps the terms of
the softmax's sum for as many classes as fit in memory of twice the weight's size. Half of that is the memory that the
weight's gradient will have. `_ranges` lays it out.

Rows are first put in order, those that count before those that are ignored. The products stop at their number, which
they read on the GPU.
"""
