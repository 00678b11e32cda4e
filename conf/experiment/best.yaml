# @package _global_
# Closer to the original, in hours: quantize.train_minutes sets a limit.
data:
  gradient_samples: ${data.samples}
  written_samples: 128
sensitivity:
  rows: 256
search:
  keep_speed: false
quantize:
  groups: dynamic
  correction: true
  train_steps: auto
