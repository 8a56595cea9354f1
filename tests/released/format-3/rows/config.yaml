mesh: 1x1x1
platform: auto
steps: 4
seed: 0
exact: false
init: /srv/example/lora/checkpoints/3
freeze: []
tensorboard: false
model:
  family: llama
  layers: 2
  width: 16
  heads: 4
  kv_heads: 2
  head_width: 8
  activation: silu
  mlp_width: 12
  context: 64
  max_context: 131072
  dropout: 0.0
  vocab: 260
  norm_eps: 0.001
  rope_theta: 50.0
  rope_scaling:
    kind: llama3
    factor: 4.0
    original_context: 10
    low_freq_factor: 0.5
    high_freq_factor: 1.0
  tie_embeddings: false
  experts: 0
  z_loss: 0.0
batch:
  size: 4
  local: 4
  micro: 4
  accumulation: 1
data:
  train:
  - /srv/example/prepared-chats
  weights: []
  validation: []
  validation_fraction: 0.01
  field: text
  cache_size: 100.0
  mask_after_eot: false
  separate_documents: true
  dtype: uint16
lora:
  rank: 2
  targets:
  - query
  tokens:
  - 49
  - 259
optimizer:
  kind: adamw
  lr: 0.01
  min_lr: 0.001
  warmup_steps: 0
  decay_steps: 4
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
spikes:
  action: warn
  window: 128
  sigmas: 6.0
  loss_ratio: 1.2
  norm_ratio: 5.0
checkpoint:
  every: 0
  every_minutes: 15.0
  keep: 3
  keep_every: 0
  keep_best: 0
eval:
  every: 2
  batches: 20
