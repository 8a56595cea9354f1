# Llama 3.1 8B, trained in full on rewards, on 8 GPUs.
#   jaxhp train configs/llama-3.1-8b-grpo.yaml --init meta-llama/Llama-3.1-8B-Instruct --data.train prompts.jsonl \
#       --grpo.rewards rewards.py:is_correct
#   jaxhp plan configs/llama-3.1-8b-grpo.yaml --target H100 --compile
# `--init` gives the model's shape. It is spelled out here so that `plan` needs no download.
objective: grpo
mesh: fsdp=8
steps: 500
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
batch: {size: 512}
grpo: {completions: 8, tokens: 1536}
optimizer: {lr: 1e-6, weight_decay: 0}
precision: {compute: bfloat16}
parallel: {zero: 2, recompute: full}  # ZeRO 3 would gather every layer again for each token that is drawn
