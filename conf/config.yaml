defaults:
  - _self_
  - target: transformers # or vllm, llamacpp, mlx, onnx, native
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

model:
  path: null # a Hugging Face name or a folder; +model=llama sets it
  revision: null # a branch, tag or commit on the hub
  task: auto # or causal-lm, seq2seq, embedding, reranking, text-classification and others
  name: null # to publish it under: NAME or OWNER/NAME

data:
  path: null # a file, a folder or a data set's name; with none, the model writes its own text
  report_path: null # other data for the report split
  column: null # the field that holds the text, where it is not obvious
  samples: 64 # rows that the statistics are taken from
  length: 512 # tokens in a row
  gradient_samples: 16 # how many of those rows the backward pass uses
  written_samples: 0 # further rows that a language model writes itself; both passes use them all
  search_samples: 8 # further rows, which score the search's trials
  report_samples: 8 # further rows, which only evaluate sees
  processor: null # settings for the pictures in chat rows, such as {do_image_splitting: false}

objective: # all that are set must hold; with none, and no memory, bits is 6. One size may be a list
  max_bytes: null # of the weight files: 91726592, 90MB or 1.5GiB
  ratio: null # at least this many times smaller than the source
  bits: null # 8 x bytes / parameters; a list such as [3,4,5] writes a family of sizes
  like: null # another tool's file: its size is the budget, and it is measured beside ours
  memory_mb: null # all that the runtime holds: weights, attention cache, buffers and itself
  context: 4096 # tokens that the runtime must have room for
  max_kl: null # nats a token: gives the smallest model within it
  max_perplexity_rise: null # 0.02 is 2%: gives the smallest model within it
  cost_weight: null # minimizes KL + cost_weight x (size or latency / the original's)
  min_tokens_per_s: null # of decoding, by the hardware profile

hardware: null # a profile: +hardware=this, or keys such as hardware.memory_mb=12GB

calibrate:
  precision: auto # of the passes that gather statistics: auto, fp32 or bf16
  observer: mse # for static activations; or maxabs, ema, percentile, entropy

sensitivity:
  rows: 64 # rows of each matrix that are rounded to predict a scheme's error
  table: null # a saved sensitivity.parquet, in place of measuring

search:
  schemes: null # candidates, such as [IQ4_NL,Q5_0,Q8_0]; by default the target's
  bits: null # candidate widths, such as [4,8]
  skip: [] # patterns of layers that stay as they are
  pins: null # {pattern: scheme}
  cache: null # the attention cache's type: float, q8_0, q4_0 or fp8; by default the best that fits
  vision: false # also quantize a vision-language model's tower and projector
  protect_above: null # a layer of higher sensitivity keeps 8 bits or more
  keep_speed: true # be as fast as the runtime's usual files of this size; false takes the closest
  trials: 3 # at most, besides the two baselines; 0 takes the knapsack's plan
  stop_early: true # leave out the trials that are unlikely to pay
  setting_trials: 0 # of damping and mix, on the plan's first blocks
  frontier: 0 # trials of the size and quality frontier
  plan: null # a saved or edited plan.json, in place of searching

quantize:
  rounding: gptq # or nearest
  range: search # or minmax
  damping: 0.2 # added to a Hessian's diagonal, as a share of its median
  mix: 0.5 # the gradient-weighted Hessian's share beside the plain one
  groups: static # dynamic fits each group's range after the feedback from earlier groups
  correction: false # refit each block's last layer to cancel the errors before it
  train_tokens: 0 # to learn from the original on, such as 2M
  train_steps: 0 # or so many batches; auto is about a token for every 8 weights, and 16M at most
  train_minutes: 0 # a limit on its time, or a budget by itself
  train_data_share: 0.5 # of the batches that come from the fit split; the model writes the others
  train_compression: null # on several GPUs, send gradients in so many times fewer bytes
  train_rate: 1.0 # multiplies the learning rates
  activations: none # or dynamic, static: 8-bit inputs for every layer that can have them
  smoothing: true # move outliers into the weights where activations are quantized
  bias: none # or int8
  kv_cache: none # or fp8: store scales for an FP8 attention cache

evaluate:
  uniform: auto # show the best uniform plan: auto predicts its loss, true writes and measures it
  speed: auto # time the file and the original in their runtime; auto: up to 1B parameters
  full: false # break the loss down by kind of text, up to objective.context, and in whole answers
  quote: false # let the report quote the data
  prompts: null # a file of prompts for the report's samples; needs quote
  tasks: [] # lm-eval tasks; needs the `eval` extra
  task_folder: null # a folder of your own lm-eval tasks
  task_limit: null # examples a task

memory:
  limit: null # such as 8GB; by default what is free. A model past it is streamed
  device_limit: null # of each GPU, such as 12GB; by default what is free

cluster:
  address: null # of a Ray cluster, or auto; needs the `ray` extra
  studies: null # postgresql://USER@HOST/DATABASE, in place of journals in the store

tracking:
  experiment: bitbudget # in MLflow
  log_model: false # also log the export, as a model that mlflow.pyfunc runs
  register: null # and register it under this name, if it passed the gate

seed: 0
device: auto # or cpu, cuda, cuda:1, mps
threads: null # by default every core, or an equal share in a parallel sweep
output: output
store: .bitbudget # cache, studies and the default MLflow database
store_limit: null # or store.limit=20GB: of kept Hessians; by default twice the source, or 5GB
dry_run: false # print layers, schemes, sizes and estimates, and stop
stop_after: evaluate # or calibrate, sensitivity, search, quantize
repeat: null # the id of an MLflow run to repeat

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${store}/hydra
  help:
    template: |
      bitbudget: the most faithful model that fits a budget.

        bitbudget model.path=NAME_OR_FOLDER objective.max_bytes=90MB target=llamacpp

      Or the best that runs on your machine, here a 12 GB card with 32 GB beside it:

        bitbudget model.path=NAME_OR_FOLDER target=llamacpp objective.context=32k \
          hardware.memory_mb=12GB hardware.host_memory_mb=32GB

      Subcommands:
        compare ORIGINAL FILE... [KEY=VALUE...]  measure anyone's files on the same held-out rows
        init [FOLDER] [KEY=VALUE...]             make a folder a DVC project
        stage NAME                               run one of that project's stages
        fetch-converter                          get llama.cpp's converter, for further families
        store list | prune                       show or trim the cache
        profile                                  time this machine into a hardware profile

      The keys that matter most:
        model.path=NAME_OR_FOLDER   the model; +model=llama is a small one to try
        target=llamacpp             or transformers, vllm, mlx, onnx, native
        data.path=my.txt            text like your own; with none, the model writes some
        +hardware=this              the budget as the memory of this machine
        objective.max_bytes=4GB     or as a size
        objective.bits=4.5          or in bits a weight; [3,4,5] writes a family of sizes
        objective.like=their.gguf   or as another file's size, which is measured beside ours
        objective.max_kl=0.02       or as the loss that you can afford
        +experiment=best            slower, and closer to the original; or quick
        output=output               where the model and its report go
        dry_run=true                show what fits, and what the run would take, and stop

      `bitbudget --cfg job` prints every key with its default. `-m` sweeps, as in -m seed=0,1.
