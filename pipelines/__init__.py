"""Batch jobs over archives and their results."""

if __name__ != "dermray.pipelines":
    raise ImportError("Import this package as `dermray.pipelines`, or it would be loaded twice.")
