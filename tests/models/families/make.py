"""Writes this folder with transformers: a tiny random model of each family, and its logits, loss and gradients.

The gradients are saved as the weights of a second model. The loss is that of packed rows, each of whose documents
transformers is given alone. Needs the `bench` extra.
"""

import copy
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

HERE = Path(__file__).parent
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "rms_norm_eps": 1e-3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 12}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
ROPE = {"rope_type": "default", "rope_theta": 50.0}
# With heads of 8 and this base, one pair of channels is kept, one blended and two slowed.
LLAMA3 = ROPE | {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 0.5, "high_freq_factor": 1.0}
FAMILIES = {
    "llama": {"head_dim": 8, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 10}},
    "mistral": {"sliding_window": 5, "head_dim": 6},
    "mixtral": {"num_local_experts": 4},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 8},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 4, "head_dim": 6},
    "gemma3_text": {
        "head_dim": 8,
        "query_pre_attn_scalar": 5,
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": ROPE | {"rope_theta": 7.0},
            "full_attention": ROPE | {"rope_type": "linear", "factor": 2.0},
        },
        "pad_token_id": 0,
    },
    "smollm3": {"no_rope_layer_interval": 2},
}
# These have the values of published models, but for the sizes. Any that is not given is transformers' default.
YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0, "original_max_position_embeddings": 4096}
S, F = "sliding_attention", "full_attention"
QWEN3_5 = {
    "head_dim": 16,
    "layer_types": ["linear_attention", F],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 3,
    "rope_parameters": ROPE | {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [1, 1, 0]},
}
GEMMA4 = {"head_dim": 4, "global_head_dim": 16, "sliding_window": 4, "final_logit_softcapping": 30.0}
GEMMA4 |= {"rope_parameters": None, "pad_token_id": 0, "layer_types": [S, F]}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_key_value_heads": 4, "num_global_key_value_heads": 2}
FAMILIES |= {
    "ministral3": {
        "head_dim": 8,
        "rope_parameters": YARN
        | {"rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
        | {"original_max_position_embeddings": 4},
    },
    "olmo3": {
        "sliding_window": 4,
        "layer_types": [S, F],
        "rope_parameters": {
            S: ROPE | {"rope_theta": 5e5},
            F: YARN | {"rope_theta": 5e5, "factor": 8.0, "attention_factor": 1.2079441541679836},
        },
    },
    "granite": {
        "attention_multiplier": 0.015625,
        "embedding_multiplier": 12.0,
        "logits_scaling": 8.0,
        "residual_multiplier": 0.22,
        "tie_word_embeddings": True,
        "rope_parameters": ROPE | {"rope_theta": 1e7},
    },
    "gpt_oss": {"head_dim": 16, "num_local_experts": 6, "sliding_window": 4, "rope_parameters": None},
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 4, "shared_expert_intermediate_size": 6},
    "gemma4_text": GEMMA4
    | {"num_hidden_layers": 4, "layer_types": [S, F, S, F], "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 32},
    "gemma4_experts": GEMMA4
    | KEYS_AS_VALUES
    | {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 4},
    "gemma4_unified_text": GEMMA4 | KEYS_AS_VALUES,
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 10,
        "kv_lora_rank": 6,
        "qk_nope_head_dim": 4,
        "qk_rope_head_dim": 8,
        "v_head_dim": 5,
        "first_k_dense_replace": 1,
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 4,
        "rope_parameters": YARN | {"rope_theta": 1e4, "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
}
STORED_BUFFERS = "layer_scalar", "e_score_correction_bias"
DOCUMENTS = [12], [5, 7], [1, 2, 9], [3, 3, 3, 3]  # their lengths, in each row


def config_of(family, **changes):
    settings = {"model_type": family} | SIZES | {"rope_parameters": ROPE} | FAMILIES[family] | changes
    return transformers.AutoConfig.for_model(**copy.deepcopy(settings))


def random_model(family, **changes):
    torch.manual_seed(0)
    return randomized(transformers.AutoModelForCausalLM.from_config(config_of(family, **changes)))


def randomized(model):
    for tensor in *model.parameters(), *_stored_buffers(model).values():
        tensor.data.add_(0.3 * torch.randn_like(tensor))  # enough for every part to matter, and no norm's scale is 1
    return model.eval()


def _stored_buffers(model):
    return {name: buffer for name, buffer in model.named_buffers() if name.endswith(STORED_BUFFERS)}


def save_gradients(model, folder):
    zeros = {name: torch.zeros_like(buffer) for name, buffer in _stored_buffers(model).items()}
    model.save_pretrained(folder, state_dict=zeros | {name: p.grad for name, p in model.named_parameters()})


def write(family):
    model, folder = random_model(family), HERE / family
    model.save_pretrained(folder / "model")
    tokens = torch.randint(SIZES["vocab_size"], (4, 13))
    tokens[0, 3] = 0  # Gemma's padding token
    documents = [one for row, lengths in zip(tokens, DOCUMENTS, strict=True) for one in row[:-1].split(lengths)]
    alone = torch.cat([model(document[None]).logits[0] for document in documents])
    loss = torch.nn.functional.cross_entropy(alone, tokens[:, 1:].flatten())
    loss.backward()
    np.savez(
        folder / "outputs.npz",
        tokens=tokens.int().numpy(),
        logits=model(tokens[:, :-1]).logits.detach().numpy(),
        positions=np.int32([[place for length in lengths for place in range(length)] for lengths in DOCUMENTS]),
        loss=loss.item(),
    )
    save_gradients(model, folder / "gradients")
    (folder / "gradients/generation_config.json").unlink()


if __name__ == "__main__":
    for family in sys.argv[1:] or FAMILIES:
        write(family)
