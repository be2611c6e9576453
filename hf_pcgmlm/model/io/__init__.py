"""Loading, saving and resizing models."""
