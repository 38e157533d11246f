"""Builds, releases and grades the course. Holds answers: not for learners."""
