# Each stage leaves a small manifest; its bulk is in the store, which `python -m pipeline` shares.
stages:
  # The model may be a name on the hub and the text may be absent, so neither can be a plain
  # dependency. This step digests them, and checks the config, on every `dvc repro`.
  inputs:
    cmd: python -m pipeline.stages inputs
    always_changed: true
    outs:
      - manifests/inputs.json: {cache: false}
      - manifests/saved.json: {cache: false}
  # Every stage depends on store.py, which holds the version of each kind of result.
  calibrate:
    cmd: python -m pipeline.stages calibrate
    deps:
      - manifests/inputs.json
      - manifests/saved.json
      - pipeline/engine/activations.py
      - pipeline/engine/calibrate.py
      - pipeline/engine/smoothing.py
      - pipeline/engine/splits.py
      - pipeline/stages/store.py
    params:
      - model
      - data
      - calibrate
      - device
      - seed
      # These decide which formats the activations may get, and which layers are smoothed.
      - quantize.activations
      - quantize.smoothing
      - search.schemes
      - search.bits
      - search.skip
      - search.pins
      - hardware
      - target
    outs:
      - manifests/calibrate.json: {cache: false}
  sensitivity:
    cmd: python -m pipeline.stages sensitivity
    deps:
      - manifests/saved.json
      - manifests/calibrate.json
      - pipeline/engine/hessians.py
      - pipeline/engine/sensitivity.py
      - pipeline/stages/store.py
    params:
      - sensitivity
      - quantize
      - search.schemes
      - search.bits
      - search.skip
      - search.pins
      - hardware
      - target
    outs:
      - manifests/sensitivity.json: {cache: false}
  # The calibration's key covers only the fit split, so the stages that read another list the data.
  search:
    cmd: python -m pipeline.stages search
    deps:
      - manifests/inputs.json
      - manifests/saved.json
      - manifests/calibrate.json
      - manifests/sensitivity.json
      - pipeline/engine/reference.py
      - pipeline/engine/rounder.py
      - pipeline/engine/search.py
      - pipeline/stages/store.py
    params: [data, objective, search, hardware, quantize, target]
    outs:
      - manifests/search.json: {cache: false}
  quantize:
    cmd: python -m pipeline.stages quantize
    deps:
      - manifests/inputs.json
      - manifests/calibrate.json
      - manifests/search.json
      - pipeline/engine/quantize.py
      - pipeline/engine/refine.py
      - pipeline/engine/rounder.py
      - pipeline/stages/store.py
    params: [data, quantize, target]
    outs:
      - manifests/quantize.json: {cache: false}
  evaluate:
    cmd: python -m pipeline.stages evaluate
    deps:
      - manifests/inputs.json
      - manifests/search.json
      - manifests/quantize.json
      - pipeline/engine/evaluate.py
      - pipeline/engine/reference.py
      - pipeline/stages/store.py
    params: [data, evaluate, objective, memory, tracking]
    outs:
      - ${output}: {persist: true}
    metrics:
      - manifests/metrics.json: {cache: false}
