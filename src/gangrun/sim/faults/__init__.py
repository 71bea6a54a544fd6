"""A seeded simulation that drives the production core through faults, while a checker watches."""
