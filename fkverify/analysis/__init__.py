"""Looks inside a kernel: the lines that lose accuracy, the instructions it compiles to, and its worst inputs."""
