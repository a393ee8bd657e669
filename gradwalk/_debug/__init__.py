"""The debugger, which turns a graph, a trace or a training loop into a report."""
