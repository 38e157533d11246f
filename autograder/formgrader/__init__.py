"""nbgrader's Formgrader for manual marks, on a server that can run no code."""
