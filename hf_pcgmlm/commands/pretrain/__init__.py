"""`pcgmlm train`: from raw text to a saved model with its card. Start at command.py."""
