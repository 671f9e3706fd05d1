"""Recipes, the training loop, calibration and the Ray Train driver."""
