"""Tables as users bring them: cells, column roles, and which images a row is about."""
