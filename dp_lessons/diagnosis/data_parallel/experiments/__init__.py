"""Running the module under chosen conditions."""
