"""Models without their weights: Hugging Face, meta kernels, the peak and the plan of memory."""
