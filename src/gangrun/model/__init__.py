"""Specs, records and messages: data only."""
