"""What starts a watch or an audit: the command line, launchers, pytest and IPython."""
