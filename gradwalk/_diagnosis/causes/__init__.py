"""Every cause, with its wording and its fix. Which one applies is decided in decide.py and cuts.py.

A reason names no tensor, so that it can speak for a whole group.
"""
