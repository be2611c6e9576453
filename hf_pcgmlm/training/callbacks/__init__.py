"""What runs beside the training loop: checks, signal handling, progress and the reported loss."""
