"""Findings, and their forms as text, JSON and HTML. Nothing here imports torch."""
