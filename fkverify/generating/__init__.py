"""From an op to its cases and their tensors, generated or captured."""
