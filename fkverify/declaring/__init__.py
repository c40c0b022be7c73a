"""How an op is described to the verifier, which knows no op of its own."""
