"""The error that the command line reports without a traceback."""


class WorkspaceError(Exception):
    """Something about the learner's files that they can put right; the message says how."""
