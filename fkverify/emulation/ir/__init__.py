"""Reads Triton's IR, PTX and AMD assembly. It executes nothing."""
