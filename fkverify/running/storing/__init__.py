"""Keeps a run safe while it is made: its file, its environment, and the journal of a supervised worker."""
