"""What a launch is, whatever its language: its checked memory, its source sites and how its floats are held."""
