# Qwen3.5 9B, fine-tuned with LoRA on packed conversations, on one GPU of 80 GB.
#   jaxhp train configs/qwen3.5-9b-lora.yaml --init Qwen/Qwen3.5-9B --data.train chats.jsonl
#   jaxhp plan configs/qwen3.5-9b-lora.yaml --target H100 --compile
# `--init` gives the model's shape. It is spelled out here so that `plan` needs no download.
mesh: 1x1x1
steps: 1000
model:
  family: qwen3_5
  layers: 32
  width: 4096
  heads: 16
  kv_heads: 4
  head_width: 256
  delta_heads: 32
  delta_key_heads: 16
  delta_key_width: 128
  value_width: 128
  mlp_width: 12288
  vocab: 248320
  tie_embeddings: false
  context: 4096
  norm_eps: 1e-6
  rope_theta: 1e7
lora: {rank: 16}
batch: {size: 8}
data: {separate_documents: true}
optimizer: {lr: 2e-4, weight_decay: 0}
precision: {compute: bfloat16}
parallel: {recompute: full}
