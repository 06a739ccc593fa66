"""Plumbing that belongs to no stage."""
