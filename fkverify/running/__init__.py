"""Calls a target on a case, on a GPU or in emulation, and notes what it did."""
