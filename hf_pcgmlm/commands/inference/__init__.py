"""The commands that run a saved model: `fill`, `score`, `eval` and `predict`."""
