"""BERT and ModernBERT on packed tokens, with their heads and checkpoints. This package knows nothing of masking."""
