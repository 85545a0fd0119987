"""Objectives, and what minimises them."""
