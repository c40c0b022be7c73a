"""The tile emulator, which runs Triton's IR with NumPy."""
