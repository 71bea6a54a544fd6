"""Real clusters for tests to use."""
