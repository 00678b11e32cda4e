"""Storage formats, and the rounding of one weight matrix into them."""
