"""ModernBERT (Warner et al., 2024) on transformers' config: its embeddings, layer and head."""
