"""Arrays in, arrays out. Nothing here knows of paths, config files or Luigi."""
