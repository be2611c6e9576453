"""BERT and ModernBERT on packed tokens, with their heads and checkpoints. This package knows nothing of masking."""

# Importing transformers registers the Auto classes, which imports the modules here. None may be half imported then.
import transformers  # noqa: F401
