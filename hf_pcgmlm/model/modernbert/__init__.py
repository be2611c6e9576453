"""ModernBERT (Warner et al., 2024) on stock's config: its embeddings, layer and head."""
