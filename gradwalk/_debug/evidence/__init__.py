"""Collect what the graph, the trace, the source and the engine show, without judging it."""
