"""The one diagnosis behind explain, audit, watch and the command line."""
