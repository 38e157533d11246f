"""The time limits that `dp-lessons check` and the grader both apply to a notebook."""

CELL_SECONDS = 120  # a cell that runs longer is interrupted, and the next one runs
CELLS_PER_NOTEBOOK = 10  # the whole notebook gets this many times a cell's limit
