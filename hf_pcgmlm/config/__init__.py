"""The options of every command, their defaults, and how they are resolved. Nothing here is slow to import."""
