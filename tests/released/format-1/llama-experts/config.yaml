mesh: expert=2,pipe=2
platform: auto
steps: 8
seed: 0
tensorboard: false
model:
  family: llama
  layers: 2
  width: 8
  heads: 2
  kv_heads: 1
  mlp_width: 8
  context: 8
  max_context: 8
  dropout: 0.1
  vocab: 61
  norm_eps: 1e-05
  rope_theta: 10000.0
  tie_embeddings: false
  experts: 2
  experts_per_token: 2
  capacity_factor: 1.25
  balance_weight: 0.01
batch:
  size: 4
  local: 2
  micro: 1
  accumulation: 2
data:
  train:
  - /srv/example/prepared-documents
  weights: []
  validation: []
  validation_fraction: 0.1
  field: text
  mask_after_eot: false
  dtype: uint16
optimizer:
  lr: 0.01
  min_lr: 0.001
  warmup_steps: 0
  decay_steps: 8
  schedule: cosine
  beta1: 0.9
  beta2: 0.95
  eps: 1e-08
  weight_decay: 0.1
  clip_norm: 1.0
precision:
  compute: float32
  loss_scale:
    mode: off
    max_skips: 25
parallel:
  recompute: none
  interleave: 1
checkpoint:
  every: 0
  every_minutes: 15.0
  keep: 3
  keep_every: 0
  keep_best: 0
eval:
  every: 100
  batches: 20
