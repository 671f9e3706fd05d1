"""Finds copies, leaks across a split, and doubtful labels."""
