"""Watch a training loop, and write what happens into a log."""
