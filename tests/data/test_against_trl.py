"""Token ids against TRL's SFTTrainer, under the chat templates of published models, which TRL installs."""

import itertools
import json
import re
from pathlib import Path

import pytest

from jaxhp.data.chat.conversations import ConversationEncoding
from jaxhp.data.find.inputs import find_inputs
from jaxhp.data.formats.reading import Reading
from jaxhp.data.tokenizers.tokenizer import load_tokenizer
from tests import chats
from tests.chats import turns

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it", "parameters": CITY}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {"city": 'Tromsø "by"'}}}
RECORDS = {
    "plain": {"messages": turns("Why?\n", " Because. ")},
    "long": {"messages": turns(*(f"Text {n}, naïvely." for n in range(20)))},
    "brief": {"messages": turns("2+2", "4", "3+3", "6"), "chat_template_kwargs": {"enable_thinking": False}},
    "system": {"messages": [{"role": "system", "content": "Be short."}, *turns("2+2", "4", "3+3", "6")]},
    "reasoning": {"messages": [*turns("2+2"), {"role": "assistant", "content": "4", "reasoning": "Add them."}]},
    "tools": {
        "tools": json.dumps(TOOLS),
        "messages": [
            *turns("Cold?"),
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "name": "weather", "tool_call_id": CALL["id"], "content": "-3"},
            {"role": "assistant", "content": "Yes."},
        ],
    },
}
TEMPLATES = {  # and what they render, besides the first three
    **dict.fromkeys(["smollm2", "smollm3", "gemma3", "llama3", "phi3", "phi4", "deepseekv3", "tinyllama"], "system"),
    **dict.fromkeys(["llama3_1", "llama3_2", "qwen2_5", "qwen3_coder"], "system tools"),
    **dict.fromkeys(["qwen3", "qwen3_5_think", "glm4moe", "nemotron_3_nano"], "system reasoning tools"),
    **dict.fromkeys(["mistral_7b_v0_3", "mistral_nemo"], "tools"),  # they drop the system's text, which jaxhp keeps
}


@pytest.fixture(scope="module")
def trl():
    return pytest.importorskip("trl")


def tokenizer_with(template):
    """A real vocabulary, in which the template's markers are special tokens."""
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens(re.findall(r"<\W[\w▁]+\W>|<\w+_of_turn>|\[/?[A-Z_]+\]", template or ""), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def tiny_llama(tokenizer):
    import transformers

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))


def theirs(trl, folder, tokenizer, records):
    import datasets

    model = tiny_llama(tokenizer)
    config = trl.SFTConfig(str(folder / "trl"), use_cpu=True, bf16=False, max_length=None, report_to=[])
    alike = (list(group) for _, group in itertools.groupby(records, set))  # a table's rows have the same fields
    sets = {str(n): datasets.Dataset.from_list(rows, on_mixed_types="use_json") for n, rows in enumerate(alike)}
    trainer = trl.SFTTrainer(model, config, train_dataset=sets["0"], eval_dataset=sets, processing_class=tokenizer)
    return [(row["input_ids"], row["labels"]) for one in trainer.eval_dataset.values() for row in one]


def ours(folder, tokenizer, records):
    tokenizer.save_pretrained(folder / "tokenizer")
    inputs = find_inputs([str(chats.write_lines(folder / "a.jsonl", records))], print)
    encoding = ConversationEncoding(inputs, load_tokenizer(str(folder / "tokenizer")), Reading(), int)
    found, offset = [], 0
    for ids in [sequence.tolist() for sequence in encoding]:
        targets = {place - offset for start, stop in encoding.index.targets for place in range(start, stop)}
        found.append((ids, [token if place in targets else -100 for place, token in enumerate(ids)]))
        offset += len(ids)
    assert not encoding.index.left_out
    return found


@pytest.mark.parametrize("name", TEMPLATES)
def test_conversations_have_the_same_ids_and_a_completion_the_same_labels(trl, tmp_path, name):
    tokenizer = tokenizer_with((Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text())
    records = [RECORDS[kind] for kind in ["brief", "plain", "long", *TEMPLATES[name].split()]]
    expected = theirs(trl, tmp_path, tokenizer, records)
    assert [ids for ids, _ in ours(tmp_path, tokenizer, records)] == [ids for ids, _ in expected]
    pairs = [one | {"prompt": one["messages"][:-1], "completion": one["messages"][-1:]} for one in records]
    pairs = [{key: value for key, value in one.items() if key != "messages"} for one in pairs]
    assert ours(tmp_path, tokenizer, pairs) == theirs(trl, tmp_path, tokenizer, pairs)


@pytest.mark.parametrize("kind", ["plain", "system", "long", "reasoning", "tools"])
def test_gemma_4s_reply_follows_its_generation_prompt_as_under_trls_training_template(trl, tmp_path, kind):
    served, patched = (
        tokenizer_with((Path(trl.__file__).parent / f"chat_templates/gemma4_v10{end}.jinja").read_text())
        for end in ("", "_training")
    )
    messages, tools = RECORDS[kind]["messages"], TOOLS if kind == "tools" else None
    bare = {"tools": [tool["function"] for tool in TOOLS]} if tools else {}
    ((ids, labels),) = ours(tmp_path, served, [{"messages": messages} | bare])
    if kind != "tools":  # whose prompt has no thought, after the tool's answer
        assert ids == patched.apply_chat_template(messages)["input_ids"]
    if kind != "reasoning":
        prompt = served.apply_chat_template(messages[:-1], tools, add_generation_prompt=True)["input_ids"]
        assert ids[: len(prompt)] == prompt and labels[len(prompt) - 1] == -100 != labels[len(prompt)]


def test_records_that_need_no_template_have_the_same_labels(trl, tmp_path):
    records = [
        {"prompt": "The gate is", "completion": " shut"},
        {"prompt": "The gate is ", "completion": "shut<|im_end|>"},
        {"input_ids": [5, 6, 7, 8], "completion_mask": [0, 1, 0, 1]},
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]},
    ]
    tokenizer = tokenizer_with(None)
    assert ours(tmp_path, tokenizer, records) == theirs(trl, tmp_path, tokenizer, records)
