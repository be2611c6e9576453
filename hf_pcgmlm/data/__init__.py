"""From corpora to masked batches: reading, tokenizers, packing and the collators."""
