"""Running a function in one process for each GPU."""
