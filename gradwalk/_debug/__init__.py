"""The debugger: from the graph, a trace and a training loop to a report."""
