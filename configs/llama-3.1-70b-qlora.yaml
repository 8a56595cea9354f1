# Llama 3.1 70B, fine-tuned with LoRA on packed conversations, on one GPU of 80 GB. Its matrices are held in 4 bits.
#   jaxhp train configs/llama-3.1-70b-qlora.yaml --init meta-llama/Llama-3.1-70B-Instruct --data.train chats.jsonl
#   jaxhp plan configs/llama-3.1-70b-qlora.yaml --target H100 --compile
# `--init` gives the model's shape. It is spelled out here so that `plan` needs no download.
mesh: 1x1x1
steps: 1000
model:
  family: llama
  layers: 80
  width: 8192
  heads: 64
  kv_heads: 8
  mlp_width: 28672
  vocab: 128256
  tie_embeddings: false
  context: 2048
  max_context: 131072
  rope_theta: 500000
  rope_scaling: {kind: llama3, factor: 8, original_context: 8192, low_freq_factor: 1, high_freq_factor: 4}
batch: {size: 16}
data: {separate_documents: true}
lora: {rank: 16}
optimizer: {lr: 1e-4, weight_decay: 0}
precision: {compute: bfloat16, frozen: nf4}
parallel: {recompute: full}
