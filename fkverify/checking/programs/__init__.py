"""`fkverify run`: a program that was written for a GPU, unmodified, in emulation."""
