"""A tiny chat model in Hugging Face's format, and conversations for it."""

import json
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401  gives NumPy its bfloat16
import numpy as np
from safetensors.numpy import load_file, save_file

from jaxhp.data.tokenizers.spec import byte_spec

START, TURN, END = 257, 258, 259  # after the bytes and end-of-text
VOCAB = 260
CHATML = (
    "{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
# As Qwen3's does, it keeps the reasoning, here all before a bar, only after the user's last turn.
REWRITING = """\
{% set user = namespace(last=0) %}
{% for message in messages if message.role == 'user' %}{% set user.last = messages.index(message) %}{% endfor %}
{% for message in messages %}
<turn>{{ message.role }}
{{ message.content if loop.index0 > user.last else message.content.split('|')[-1] }}<end>
{% endfor %}
{% if add_generation_prompt %}
<turn>assistant
{% endif %}"""


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def sums(path, count=40):
    return write_lines(path, [{"messages": turns(f"{n}+{n}", str(2 * n))} for n in range(count)])


def write_tokenizer(folder, template=CHATML, more=()):
    """Bytes, with three special tokens. Like Llama's, it puts `<s>` before a text."""
    spec = byte_spec()
    spec["model"]["vocab"] |= {"<|endoftext|>": 256}
    first = spec["added_tokens"][0]
    names = ["<s>", "<turn>", "<end>", *more]
    spec["added_tokens"] += [first | {"id": START + n, "content": name} for n, name in enumerate(names)]
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    spec["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [start, text],
        "pair": [start, text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
    }
    config = {"bos_token": "<s>", "eos_token": "<|endoftext|>", "padding_side": "left", "chat_template": "stale"}
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    (folder / "chat_template.jinja").write_text(template)
    return folder


def write_model(folder, template=CHATML, dtype="float32"):
    """The reference Llama, with that tokenizer's vocabulary."""
    shutil.copytree(Path(__file__).parent / "models/families/llama/model", folder)
    tensors, rng = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    for key in "lm_head.weight", "model.embed_tokens.weight":
        tensors[key] = 0.3 * rng.standard_normal((VOCAB, 16), np.float32)
    save_file({key: tensor.astype(dtype) for key, tensor in tensors.items()}, folder / "model.safetensors")
    tokens = {"bos_token_id": START, "eos_token_id": [256, 7]}
    config = json.loads((folder / "config.json").read_text()) | tokens
    config |= {"vocab_size": VOCAB, "max_position_embeddings": 131072, "dtype": dtype}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(tokens | {"do_sample": True, "temperature": 0.6}))
    return write_tokenizer(folder, template)
