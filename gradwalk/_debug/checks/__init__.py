"""The checks, one file for each kind of fault. docs/architecture.md says how to add one."""
