# Each stage leaves a small manifest; its bulk is in the store, which the command shares.
stages:
  # The model may be a name on the hub and the text may be absent, so neither can be a plain
  # dependency. This step digests them and bitbudget's version, and checks the config, every time.
  inputs:
    cmd: bitbudget stage inputs
    always_changed: true
    outs:
      - manifests/inputs.json: {cache: false}
      - manifests/saved.json: {cache: false}
  calibrate:
    cmd: bitbudget stage calibrate
    deps:
      - manifests/inputs.json
      - manifests/saved.json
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
    cmd: bitbudget stage sensitivity
    deps:
      - manifests/inputs.json
      - manifests/saved.json
      - manifests/calibrate.json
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
    cmd: bitbudget stage search
    deps:
      - manifests/inputs.json
      - manifests/saved.json
      - manifests/calibrate.json
      - manifests/sensitivity.json
    params: [model.name, data, objective, search, hardware, quantize, target]
    outs:
      - manifests/search.json: {cache: false}
  quantize:
    cmd: bitbudget stage quantize
    deps:
      - manifests/inputs.json
      - manifests/calibrate.json
      - manifests/search.json
    params: [model.name, data, quantize, target, search]
    outs:
      - manifests/quantize.json: {cache: false}
  evaluate:
    cmd: bitbudget stage evaluate
    deps:
      - manifests/inputs.json
      - manifests/saved.json
      - manifests/search.json
      - manifests/quantize.json
    params: [model.name, data, evaluate, objective, memory, tracking]
    outs:
      - ${output}: {persist: true}
      - manifests/sizes.json: {cache: false}
      - manifests/blocks.json: {cache: false}
    metrics:
      - manifests/metrics.json: {cache: false}
plots:
  - manifests/sizes.json: {x: megabytes, y: kl, template: scatter, title: Loss against file size}
  - manifests/blocks.json: {x: block, y: bits, title: Bits a weight by block}
