"""Finding plugins, loading them and calling their hooks."""
