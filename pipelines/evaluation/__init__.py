"""The parts of `dermray.evaluate`."""
