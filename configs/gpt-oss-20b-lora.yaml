# gpt-oss-20b, fine-tuned with LoRA on packed conversations, on 8 GPUs of 80 GB.
#   jaxhp train configs/gpt-oss-20b-lora.yaml --init openai/gpt-oss-20b --data.train chats.jsonl
#   jaxhp plan configs/gpt-oss-20b-lora.yaml --target H100 --compile
# The experts get adapters too, so the run is exported merged. For `export --adapter`, add `--lora.targets attn`.
# `--init` gives the model's shape. It is spelled out here so that `plan` needs no download.
mesh: expert=8
steps: 1000
model:
  family: gpt_oss
  layers: 24
  width: 2880
  heads: 64
  kv_heads: 8
  head_width: 64
  sliding_window: 128
  experts: 32
  experts_per_token: 4
  mlp_width: 2880
  vocab: 201088
  tie_embeddings: false
  context: 4096
  rope_theta: 150000
  rope_scaling: {kind: yarn, factor: 32, original_context: 4096, truncate: false}
  balance_weight: 0
lora: {rank: 16}
batch: {size: 32}
data: {separate_documents: true}
optimizer: {lr: 2e-4, weight_decay: 0}
precision: {compute: bfloat16}
parallel: {recompute: full}
