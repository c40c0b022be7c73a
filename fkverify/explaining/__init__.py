"""Which source lines lose a kernel's accuracy."""
