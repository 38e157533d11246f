"""The error that `dp-grade` shows as one line, without a traceback."""


class GradingError(Exception):
    """The command cannot go on, for a reason that the instructor can act on."""
