"""`%%gradwalk`."""
