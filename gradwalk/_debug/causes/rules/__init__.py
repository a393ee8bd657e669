"""Each module here covers one family of causes, with its conditions, its wording and its fixes.

A rule takes `(case, cuts)`, or a `Cut`, and returns a Verdict, or None if it does not apply.
decide.py lists the rules by rank. The other public functions word what a check has found.
"""
