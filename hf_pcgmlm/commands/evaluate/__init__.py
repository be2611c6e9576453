"""`pcgmlm eval`: the scores of a saved masked LM or classifier."""
