"""Comparing a module under DataParallel with itself on one device."""
