"""Photos as users bring them: sources, decoding, limits and thumbnails."""
