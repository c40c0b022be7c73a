"""Runs a command's work in another process, so that a target that dies or hangs costs one finding."""
