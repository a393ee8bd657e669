"""The checks, one file for each kind of fault. docs/contributing.md says how to add one."""
