"""The options of each command, as one flat dataclass. `--help` reads this package, so it imports nothing slow."""
