"""One node: prepare, probe, start, watch and stop its share of each gang."""
