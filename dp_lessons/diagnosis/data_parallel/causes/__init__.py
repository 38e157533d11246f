"""From what the experiments show to findings."""
