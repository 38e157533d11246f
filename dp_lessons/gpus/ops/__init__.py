"""What each call to torch does on simulated devices."""
