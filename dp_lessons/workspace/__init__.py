"""A learner's own copy of the course: making it, resetting it and seeing how far they are."""
