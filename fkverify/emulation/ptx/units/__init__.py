"""The instructions that Python runs: each is rare, and most move or compute thousands of elements."""
