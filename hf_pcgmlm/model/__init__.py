"""BERT from `torch.nn` parts, its heads and its checkpoints. Knows nothing of masking."""
