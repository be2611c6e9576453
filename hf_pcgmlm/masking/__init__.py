"""Arrays in, arrays out: units, selection, corruption. Knows neither torch nor tokenizers."""
