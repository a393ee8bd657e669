"""`gradwalk audit`."""
