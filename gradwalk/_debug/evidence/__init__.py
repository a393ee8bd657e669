"""What the graph, the trace, the source and the engine say. Nothing here judges it."""
