"""The checks, a file for each. docs/architecture.md tells how to add one."""
