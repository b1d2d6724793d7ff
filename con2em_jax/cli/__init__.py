"""The `con2em` command."""
