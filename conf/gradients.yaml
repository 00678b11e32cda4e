# python -m pipeline.gradients
defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

workload: digits # a CNN; or text, a small transformer
text: null # the file that workload=text trains on
# Or none, int8, int4, int2, int1, topk, threshold, randomk, sketch, powersgd, lowrank.
compressor: adaptive
options: {} # such as +options.ratio=0.01; adaptive takes ratio=50 by default
error_feedback: true
warmup_steps: 0
ranks: 2 # local processes, unless torchrun has started them
steps: 400
points: 10 # on the curves
seed: 0
store: .bitbudget # the default MLflow database
experiment: bitbudget-gradients

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${store}/hydra
