"""What a watch does unless told otherwise. The command line reads this without loading torch."""

DEFAULT_STEPS = 3
