"""Volumes and sharded graphs. Nothing here knows of jobs."""
