"""Builds notebooks, the student bundle and the site from the course's sources."""

from autograder.course.notebooks import learner_notebook, master_notebook

__all__ = ["learner_notebook", "master_notebook"]
