"""Define findings and reports, and render them as text, JSON and HTML. Nothing imports torch."""
