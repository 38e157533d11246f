"""What the output folder keeps between runs: records, their format, a cache and the gradebook."""
