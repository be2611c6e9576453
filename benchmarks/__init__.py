"""Us beside stock transformers. Run `python -m benchmarks --help`."""
