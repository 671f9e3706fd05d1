"""Reading what users bring: image sources, decoding, tables, label names and splits."""
