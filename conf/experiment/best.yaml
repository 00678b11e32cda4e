# @package _global_
# Closer to the original, in hours: see docs/learning.md.
data:
  gradient_samples: ${data.samples}
  written_samples: auto
sensitivity:
  rows: 256
search:
  keep_speed: false
quantize:
  groups: dynamic
  correction: true
  train_steps: auto
