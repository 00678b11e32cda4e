# @package _global_
# Slower, and closer to the original.
data:
  gradient_samples: ${data.samples}
sensitivity:
  rows: 256
quantize:
  groups: dynamic
  correction: true
  train_steps: 32
