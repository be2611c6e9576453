"""Files to records to documents, with one reader for each format."""
