"""Images joined with their tables, groups and splits, downloads and drawn lesions."""

SPLITS = ("train", "validation", "test")  # from the most seen to the least
