"""`pcgmlm compare`: fine-tune several models on one task, and say how they differ."""
