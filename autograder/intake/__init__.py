"""Finds out who handed in what. Everything here treats a submission as untrusted text."""
