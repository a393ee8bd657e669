"""A module for each family of causes, with its tests, its wording and its fixes.

A rule takes `(case, cuts)`, or a `Cut`, and returns a Verdict, or None if it does not apply.
decide.py lists the rules by rank.
"""
