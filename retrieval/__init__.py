"""The FAISS index of cases: build, update and search."""
