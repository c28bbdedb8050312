"""lampwork's own model file. docs/file-format.md defines it."""
