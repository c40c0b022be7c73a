"""A kernel against its PyTorch reference, from an example."""
