"""Scores an archive, in this process or on Ray Data."""
