"""The trainer callbacks that gradwalk.callbacks exports."""
