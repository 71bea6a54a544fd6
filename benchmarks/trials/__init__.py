"""Each trial drives one launcher, and yields pairs of a measure and a sample."""
