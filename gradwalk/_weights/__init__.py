"""The things that should learn, and the models and optimizers that they belong to."""
