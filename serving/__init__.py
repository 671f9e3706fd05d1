"""The Ray Serve application and its web page."""

if __name__ != "dermray.serving":
    raise ImportError("Import this package as `dermray.serving`, or it would be loaded twice.")
