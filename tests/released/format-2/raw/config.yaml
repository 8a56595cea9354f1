mesh: 1x1x1
platform: auto
steps: 6
seed: 0
exact: false
freeze: []
tensorboard: false
model:
  family: gpt2
  layers: 1
  width: 8
  heads: 2
  mlp_width: 32
  context: 64
  max_context: 64
  dropout: 0.0
  vocab: 260
  norm_eps: 1e-05
  tie_embeddings: true
  experts: 0
  z_loss: 0.0
batch:
  size: 4
  local: 4
  micro: 4
  accumulation: 1
data:
  train:
  - /tmp/example/raw-chats.jsonl
  - /tmp/example/raw-texts
  weights:
  - 1.0
  - 1.0
  validation: []
  validation_fraction: 0.2
  tokenizer: /tmp/example/tokenizer
  field: text
  cache_size: 100.0
  mask_after_eot: false
  separate_documents: true
  start_token: true
  dtype: uint16
optimizer:
  kind: adamw
  lr: 0.01
  min_lr: 0.001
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
