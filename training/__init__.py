"""Recipes, the training loop, calibration and the Ray Train driver."""

if __name__ != "dermray.training":
    raise ImportError("Import this package as `dermray.training`, or it would be loaded twice.")
