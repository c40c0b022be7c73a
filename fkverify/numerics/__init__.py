"""ULPs, the budget's inequality, the tally of an output's errors, and bounds derived from a reference."""
