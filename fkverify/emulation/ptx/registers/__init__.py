"""The instructions that read and write registers alone.

Each is a `Semantics`: a function of `Lanes`, which stand for a value in all 32 threads of a warp. Calling it writes
LLVM's vector IR, and `handlers` compiles that once for each form and each meaning of the tags.
"""
