"""Turn evidence into verdicts. explain, audit, watch and the commands all share this diagnosis."""
