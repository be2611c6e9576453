"""From examples to padded, masked batches."""
