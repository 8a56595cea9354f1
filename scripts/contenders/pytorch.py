"""A PyTorch GPT with one product for query, key and value, fused attention and fused AdamW; eager or compiled."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from contenders import BETAS, CLIP, DECAY, EPS, LR, Case


def build(case: Case, option: str) -> Callable[[int], list[float]]:
    device = "cuda" if case.platform == "gpu" else "cpu"
    arrays = case.weights()
    for name in [name for name in arrays if ".query." in name]:
        parts = [arrays.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        arrays[name.replace("query", "qkv")] = np.concatenate(parts, -1)
    w = {
        name: torch.tensor(array.T.copy() if name.endswith("kernel") else array, device=device, requires_grad=True)
        for name, array in arrays.items()
    }

    def linear(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.linear(x, w[f"{name}.kernel"], w[f"{name}.bias"])

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.layer_norm(x, [case.width], w[f"{name}.scale"], w[f"{name}.bias"])

    def loss_of(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        x = functional.embedding(inputs, w["tokens.embedding"]) + w["positions.embedding"]
        for block in [f"blocks.{n}" for n in range(case.layers)]:
            qkv = linear(norm(x, f"{block}.attn_norm"), f"{block}.attn.qkv")
            q, k, v = (part.unflatten(-1, (case.heads, -1)).transpose(1, 2) for part in qkv.chunk(3, -1))
            attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + linear(attended.transpose(1, 2).flatten(2), f"{block}.attn.out")
            hidden = functional.gelu(linear(norm(x, f"{block}.mlp_norm"), f"{block}.mlp.up"), approximate="tanh")
            x = x + linear(hidden, f"{block}.mlp.down")
        logits = functional.linear(norm(x, "final_norm"), w["tokens.embedding"])
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    forward: Any = torch.compile(loss_of) if option == "compiled" else loss_of
    return training(forward, list(w.values()), case.tokens(), autocast=case.dtype == "bfloat16")


def training(
    loss_of: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    parameters: list[torch.Tensor],
    ids: np.ndarray,
    autocast: bool,
) -> Callable[[int], list[float]]:
    """Steps of clipped AdamW on `loss_of(inputs, targets)`. With `autocast` the products are in bfloat16."""
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": DECAY},
        {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, LR, BETAS, EPS, fused=True)
    tokens, device = torch.from_numpy(ids).long(), parameters[0].device

    def run(steps: int) -> list[float]:
        losses = []
        for _ in range(steps):
            batch = tokens.to(device, non_blocking=True)
            with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                loss = loss_of(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, CLIP, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        return torch.stack(losses).tolist()

    return run
