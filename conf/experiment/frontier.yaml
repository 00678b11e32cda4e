# @package _global_
# Also measure the whole trade-off between size and quality, and save a plan for each point.
search:
  frontier: 12
