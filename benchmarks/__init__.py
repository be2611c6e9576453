"""This package beside transformers. Run `python -m benchmarks --help`."""
