"""What a model is calibrated on: the user's data, or text that it samples itself."""
