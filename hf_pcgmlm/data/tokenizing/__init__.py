"""Training tokenizers that come out the same every time, and measuring what one loses."""
