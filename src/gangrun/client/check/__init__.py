"""Judging what the program of `gang check` measured."""
