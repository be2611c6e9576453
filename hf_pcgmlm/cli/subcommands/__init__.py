"""One small module for each command: declare its flags, call the library, and format the result."""
