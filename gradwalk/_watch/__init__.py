"""Follow a training loop: its passes, its optimizers, its models and its crashes."""
