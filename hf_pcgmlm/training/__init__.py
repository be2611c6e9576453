"""The `Trainer` subclasses, their loader and their checkpoints."""
