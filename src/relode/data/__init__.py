"""Generators, file readers and splits."""
