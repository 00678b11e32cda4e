# @package _global_
defaults:
  - override /target: native

model:
  path: google-t5/t5-small
data:
  samples: 128
  length: 64
  search_samples: 32
  report_samples: 128
