"""The one place where the Python side uses torch's private interfaces."""
