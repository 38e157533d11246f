"""The Linux mechanisms that confine student code."""
