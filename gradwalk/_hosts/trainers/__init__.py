"""The callbacks that gradwalk.callbacks offers."""
