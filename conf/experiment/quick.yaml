# @package _global_
# A first look: a quarter of the text, and no trials.
data:
  samples: 32
  length: 256
  gradient_samples: 8
  search_samples: 4
  report_samples: 4
search:
  trials: 0
