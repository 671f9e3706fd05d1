"""The Ray Serve application and its web page."""
