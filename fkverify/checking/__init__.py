"""The verdict on accuracy and safety: `check` and `replay`."""
