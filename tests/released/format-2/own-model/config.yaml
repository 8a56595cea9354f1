mesh: 1x1x1
platform: auto
steps: 6
seed: 0
exact: false
freeze: []
tensorboard: false
batch:
  size: 4
  local: 4
  micro: 4
  accumulation: 1
optimizer:
  clip_norm: 1.0
precision:
  compute: float32
  loss_scale:
    mode: off
    max_skips: 25
parallel:
  recompute: none
spikes:
  action: warn
  window: 128
  sigmas: 6.0
  loss_ratio: 1.2
  norm_ratio: 5.0
checkpoint:
  every: 0
  every_minutes: 15.0
  keep: 1
  keep_every: 0
  keep_best: 0
eval:
  every: 2
  batches: 20
