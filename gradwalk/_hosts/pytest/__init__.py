"""`pytest --gradwalk`."""
