"""gangrun: a gang scheduler and launcher for multi-node ML training."""

__version__ = "0.1.0"
