"""Python children of a simulated process see the same GPUs."""
