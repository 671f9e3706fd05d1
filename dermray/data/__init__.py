"""Reading what users bring: image sources, decoding, tables, label names and splits."""

SPLITS = ("train", "validation", "test")  # from the most seen to the least
