"""The `%%gradwalk` cell magic for IPython and notebooks."""
