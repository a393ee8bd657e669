"""The command line: `gradwalk build`, `audit` and `run`."""
