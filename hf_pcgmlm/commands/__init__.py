"""Each command of `pcgmlm` as a library call."""
