model:
  path: HuggingFaceTB/SmolLM2-135M
  revision: null
  task: auto
  name: null
data:
  path: null
  report_path: null
  column: null
  samples: 64
  length: 512
  gradient_samples: 16
  written_samples: 0
  search_samples: 8
  report_samples: 8
  processor: null
objective:
  max_bytes: null
  ratio: null
  bits: null
  like: null
  memory_mb: null
  context: 4096
  max_kl: null
  max_perplexity_rise: null
  cost_weight: null
  min_tokens_per_s: null
hardware: null
calibrate:
  precision: auto
  observer: mse
sensitivity:
  rows: 64
  table: null
search:
  schemes: null
  bits: null
  skip: []
  pins: null
  cache: null
  vision: false
  protect_above: null
  keep_speed: true
  trials: 3
  stop_early: true
  setting_trials: 0
  frontier: 0
  plan: null
quantize:
  rounding: gptq
  range: search
  damping: 0.2
  mix: 0.5
  groups: static
  correction: false
  train_tokens: 0
  train_steps: 0
  train_minutes: 0
  train_data_share: 0.5
  train_compression: null
  train_rate: 1.0
  activations: none
  smoothing: true
  bias: none
  kv_cache: none
evaluate:
  uniform: auto
  speed: auto
  full: false
  quote: false
  prompts: null
  tasks: []
  task_folder: null
  task_limit: null
memory:
  limit: null
  device_limit: null
cluster:
  address: null
  studies: null
tracking:
  experiment: bitbudget
  log_model: false
  register: null
seed: 0
device: auto
threads: null
output: output
store: .bitbudget
store_limit: null
dry_run: false
stop_after: evaluate
repeat: null
target:
  name: transformers
