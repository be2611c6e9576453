"""Whole commands as library calls: flags become a plan, and the plan becomes a run."""
