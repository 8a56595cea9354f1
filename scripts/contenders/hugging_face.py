"""transformers and peft, in a plain loop.

An option is a dtype and then, for a model with experts, an `experts_implementation`. The dtype `autocast` is bfloat16
over float32 weights. In `bfloat16` the model's own weights are that, and peft keeps its adapters in float32.
"""

from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers
from torch.nn import functional

from contenders import Tuning
from contenders.pytorch import training

transformers.logging.disable_progress_bar()


def write(model: Any, rank: int | None, folder: str) -> None:
    """Saves new adapters of the model with that name or, with no `rank`, a random model with that config.json."""
    torch.manual_seed(0)
    if rank:
        adapters = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
        made = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), adapters)
    else:
        made = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**model))
    made.save_pretrained(folder)


def build(case: Tuning, option: str) -> Callable[[int], list[float]]:
    dtype, _, experts = option.partition(" ")
    options: dict[str, Any] = {"dtype": torch.bfloat16 if dtype == "bfloat16" else torch.float32}
    if case.rank:
        model = peft.AutoPeftModelForCausalLM.from_pretrained(case.folder, is_trainable=True, **options)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            case.folder, experts_implementation=experts, **options
        )
    model.to("cuda" if case.platform == "gpu" else "cpu").train()

    def loss_of(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = model(inputs, use_cache=False).logits
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    return training(loss_of, [p for p in model.parameters() if p.requires_grad], case.tokens(), dtype == "autocast")
