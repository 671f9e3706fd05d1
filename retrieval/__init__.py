"""The FAISS index of cases: build, update and search."""

if __name__ != "dermray.retrieval":
    raise ImportError("Import this package as `dermray.retrieval`, or it would be loaded twice.")
