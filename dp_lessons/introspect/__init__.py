"""Looking into the user's objects and code, for tracing, diagnosis and checks."""
