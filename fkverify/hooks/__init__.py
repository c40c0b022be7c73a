"""Every use of a private interface of Triton or torch lives in this package."""
