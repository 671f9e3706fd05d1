"""The model: from a photo and its metadata to an answer."""
