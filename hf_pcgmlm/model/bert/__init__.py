"""BERT: its config, embeddings, layer and head, and what is built on them."""
