# @package _global_
defaults:
  - override /target: native

model:
  path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
data:
  samples: 256
  length: 64
  search_samples: 96
  report_samples: 384
