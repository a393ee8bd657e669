"""The queries, over the walker in csrc/core. They need nothing of gradwalk but its builder."""
