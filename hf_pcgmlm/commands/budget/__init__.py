"""`--budget`: from a time limit to explicit options."""
