"""Training, evaluating and shipping a model: the library behind each command."""
