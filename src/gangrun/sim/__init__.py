"""Simulators that drive the production core."""
