"""From a configuration to a tokenizer, a dataset, a model and a trainer."""
