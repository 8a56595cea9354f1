mesh: 2x1x1
platform: auto
steps: 6
seed: 0
exact: true
freeze: []
tensorboard: false
model:
  family: llama
  layers: 1
  width: 8
  heads: 2
  kv_heads: 2
  mlp_width: 12
  context: 8
  max_context: 8
  dropout: 0.1
  vocab: 257
  norm_eps: 1e-05
  rope_theta: 10000.0
  tie_embeddings: true
  experts: 0
  z_loss: 0.0
batch:
  size: 4
  local: 2
  micro: 1
  accumulation: 2
data:
  train:
  - /srv/example/prepared
  weights: []
  validation: []
  validation_fraction: 0.01
  field: text
  cache_size: 100.0
  mask_after_eot: false
  dtype: uint16
optimizer:
  kind: adamw
  lr: 0.001
  min_lr: 0.0001
  warmup_steps: 0
  decay_steps: 6
  schedule: cosine
  beta1: 0.9
  beta2: 0.95
  eps: 1e-08
  weight_decay: 0.1
  no_decay: []
  clip_norm: 1.0
precision:
  compute: float32
  loss_scale:
    mode: off
    max_skips: 25
parallel:
  recompute: none
  attention: blockwise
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
