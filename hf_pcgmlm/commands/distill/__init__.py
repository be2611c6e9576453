"""`pcgmlm distill`: a small model that learns from a large one. Start at command.py."""
