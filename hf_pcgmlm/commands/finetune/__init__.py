"""`pcgmlm finetune`: from a labelled file to a saved classifier. Start at command.py."""
