"""Build a model and a batch from a config, on the meta device."""
