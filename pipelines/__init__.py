"""Batch jobs over archives and their results."""
