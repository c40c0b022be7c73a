"""float64 references, each with an mpmath twin. They share no code and no constant with the kernels."""
