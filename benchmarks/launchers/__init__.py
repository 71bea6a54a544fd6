"""gangrun and its peers behind one interface, each on namespace hosts of its own."""
