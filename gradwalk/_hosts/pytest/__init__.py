"""The pytest plugin behind `pytest --gradwalk`."""
