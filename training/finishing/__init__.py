"""What follows the last step: calibration, rules and the model card."""
