"""Arrays in, arrays out: selecting and corrupting tokens. Nothing here imports torch or tokenizers."""
