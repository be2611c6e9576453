"""From documents to sequences of token ids: split, pack, cache, stream and mix."""
