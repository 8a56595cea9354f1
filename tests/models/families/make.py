"""Writes this folder with transformers: a tiny random model of each family, and its logits, loss and gradients.

The gradients are saved as the weights of a second model. Needs the `bench` extra.
"""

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


def random_model(model_type, **changes):
    torch.manual_seed(0)
    settings = SIZES | {"rope_parameters": dict(ROPE)} | FAMILIES[model_type] | changes
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    for parameter in model.parameters():  # large enough for every part to matter, and no norm's scale is 1
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    return model.eval()


def save_gradients(model, folder):
    model.save_pretrained(folder, state_dict={name: p.grad for name, p in model.named_parameters()})


if __name__ == "__main__":
    for model_type in FAMILIES:
        model, folder = random_model(model_type), HERE / model_type
        model.save_pretrained(folder / "model")
        tokens = torch.randint(SIZES["vocab_size"], (4, 13))
        tokens[0, 3] = 0  # Gemma's padding token
        logits = model(tokens[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        np.savez(folder / "outputs.npz", tokens=tokens.int().numpy(), logits=logits.detach().numpy(), loss=loss.item())
        save_gradients(model, folder / "gradients")
        (folder / "gradients/generation_config.json").unlink()
