"""What a watch has seen, as plain data, and the weights that it is about."""
