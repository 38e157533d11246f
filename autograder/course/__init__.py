"""Builds notebooks, the student bundle and the site from the course's sources."""
