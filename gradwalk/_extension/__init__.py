"""Compile the C++ extension, and load it."""
