"""The hosts that start a watch or an audit: the command line, trainers, pytest and IPython."""
