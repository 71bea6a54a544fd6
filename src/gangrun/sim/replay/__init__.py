"""Replays a job trace through the production core, with simulated agents."""
