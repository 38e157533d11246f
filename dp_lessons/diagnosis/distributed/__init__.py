"""Judges the logs of a job's ranks. Each check is a function of those logs alone."""
