"""Every use of torch's private interfaces from Python, and every patch of torch."""
