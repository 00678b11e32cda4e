# @package _global_
defaults:
  - override /target: native

model:
  path: microsoft/resnet-50
data:
  samples: 64
  search_samples: 32
  report_samples: 32
