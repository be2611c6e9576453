"""Records to labelled examples."""
