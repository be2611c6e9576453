"""Cards, curves, summaries and pages. They read results, and change nothing."""
