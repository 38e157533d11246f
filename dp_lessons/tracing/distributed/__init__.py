"""Each rank's collectives, steps and files as a log of plain data, and its pictures."""
