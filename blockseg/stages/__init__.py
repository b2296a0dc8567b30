"""One Luigi task class per stage: its config, its units of work and its I/O."""
