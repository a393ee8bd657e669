"""gradwalk's benchmarks: `python -m benchmarks`, from the checkout."""
