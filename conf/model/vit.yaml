# @package _global_
defaults:
  - override /target: native

model:
  path: google/vit-base-patch16-224
data:
  samples: 32
  search_samples: 16
  report_samples: 16
