"""The files that Canvas, Moodle and Gradescope import."""
