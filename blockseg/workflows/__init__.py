"""Luigi workflows: each is a short list of stages."""
