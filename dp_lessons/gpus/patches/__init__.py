"""Replacements for the parts of torch that need CUDA. Each module has an `install`."""
