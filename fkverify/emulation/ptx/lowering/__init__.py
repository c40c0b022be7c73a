"""The rows of the table for what the engine does itself."""
