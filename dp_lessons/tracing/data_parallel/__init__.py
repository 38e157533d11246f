"""Recording and drawing one DataParallel call."""
