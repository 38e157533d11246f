"""Each GPU's bytes over time."""
