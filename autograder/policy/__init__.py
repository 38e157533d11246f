"""A term's rules, from `course.toml`."""
