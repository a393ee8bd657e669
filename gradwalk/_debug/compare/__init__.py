"""Record the first steps of a run as small sketches, and compare two such records."""
