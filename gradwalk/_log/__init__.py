"""What a watch has seen, as plain data that can be sent to another process."""
