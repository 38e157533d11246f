"""One module for each `dp-lessons` command, with `add_arguments` and `run`."""
