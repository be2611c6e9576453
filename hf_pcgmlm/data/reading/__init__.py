"""Corpora as people save them, read into records that remember where they came from."""
