# Llama 3.1 8B, tuned in full on preferences, on 8 GPUs. The reference is split over them as the model is.
#   jaxhp train configs/llama-3.1-8b-dpo.yaml --init meta-llama/Llama-3.1-8B-Instruct --data.train pairs.jsonl
#   jaxhp plan configs/llama-3.1-8b-dpo.yaml --target H100 --compile
# `--init` gives the model's shape. It is spelled out here so that `plan` needs no download.
objective: dpo
mesh: fsdp=8
epochs: 1
model:
  family: llama
  layers: 32
  width: 4096
  heads: 32
  kv_heads: 8
  mlp_width: 14336
  vocab: 128256
  tie_embeddings: false
  context: 2048
  max_context: 131072
  rope_theta: 500000
  rope_scaling: {kind: llama3, factor: 8, original_context: 8192, low_freq_factor: 1, high_freq_factor: 4}
batch: {size: 64}
optimizer: {lr: 1e-6, weight_decay: 0}
precision: {compute: bfloat16}
parallel: {zero: 3, recompute: full}
