"""Plain data: cases, budgets, number formats, GPUs and runs. Nothing here imports torch."""
