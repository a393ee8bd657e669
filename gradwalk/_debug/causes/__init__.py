"""Evidence in, verdicts out: the one diagnosis behind explain, audit, watch and the commands."""
