"""Where each framework keeps a weight, and how the weight lies across ranks."""
