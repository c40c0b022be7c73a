"""Runs PTX's arithmetic: a kernel's inline assembly, and what Triton compiles libdevice and its rarer operations to."""
