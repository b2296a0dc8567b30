"""Functions behind the commands."""
