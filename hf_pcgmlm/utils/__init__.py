"""Small helpers that know nothing of models: paths, atomic writes, text for display, and compilation."""
