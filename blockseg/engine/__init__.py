"""Runs stages: configs, receipts, job files and the retry loop."""
