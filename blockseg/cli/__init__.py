"""The `blockseg` command."""
