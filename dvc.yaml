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
  calibrate:
    cmd: python -m pipeline.stages calibrate
    deps: [manifests/inputs.json, pipeline/stages/calibrate.py]
    params: [model, data, calibrate, device, seed]
    outs:
      - manifests/calibrate.json: {cache: false}
  sensitivity:
    cmd: python -m pipeline.stages sensitivity
    deps:
      - manifests/calibrate.json
      - manifests/saved.json
      - pipeline/stages/curvature.py
      - pipeline/stages/rounder.py
      - pipeline/stages/sensitivity.py
    params: [sensitivity, quantize, target, search.schemes, search.pins, seed]
    outs:
      - manifests/sensitivity.json: {cache: false}
  search:
    cmd: python -m pipeline.stages search
    deps: [manifests/sensitivity.json, manifests/saved.json, pipeline/stages/search.py]
    params: [objective, search, hardware]
    outs:
      - manifests/search.json: {cache: false}
  quantize:
    cmd: python -m pipeline.stages quantize
    deps: [manifests/search.json, pipeline/stages/quantize.py, pipeline/stages/refinement.py]
    params: [quantize, target]
    outs:
      - manifests/quantize.json: {cache: false}
  evaluate:
    cmd: python -m pipeline.stages evaluate
    deps: [manifests/search.json, manifests/quantize.json, pipeline/stages/evaluate.py]
    params: [evaluate, objective, memory, tracking]
    outs:
      - ${output}: {persist: true}
    metrics:
      - manifests/metrics.json: {cache: false}
