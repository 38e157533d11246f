"""A learner's own copy of the course: making it, resetting it and seeing how far they are."""

from dp_lessons.errors import WorkspaceError
from dp_lessons.workspace.files import copy_course, find_folder, reset
from dp_lessons.workspace.overview import status

__all__ = ["WorkspaceError", "copy_course", "find_folder", "reset", "status"]
