"""How version 0.1.0 rendered a record. A run that it began goes on with these tokens, so they must never change."""

from collections.abc import Iterator

from jaxhp.data.chat.targets import Rendering, common_ids
from jaxhp.data.chat.template import ChatTemplate, Message, TemplateError, Variables


def released_renderings(record: dict, template: ChatTemplate) -> Iterator[Rendering]:
    """A sequence for each turn, but for those that the next one's continues token for token."""
    try:
        messages, first = _messages(record)
    except (AttributeError, KeyError, TypeError):
        raise ValueError("version 0.1.0 did not read this form of conversation.") from None
    last, variables = None, {"tools": record.get("tools") or None}
    for number in range(max(first, 1), len(messages)):
        if messages[number].get("role") != "assistant" or not messages[number].get("weight", 1):
            continue
        prompt, ids = template.tokenizer.encode_batch(_texts(messages[: number + 1], variables, template))
        start = max(common_ids(prompt, ids), 1)
        targets = [(start, len(ids))] if start < len(ids) else []
        if last and common_ids(last.ids, ids) == len(last.ids):
            targets, last = last.targets + targets, None
        if targets:
            yield from [last] if last else []
            last = Rendering(ids, targets, [stop for _, stop in targets])
    yield from [last] if last else []


def _messages(record: dict) -> tuple[list[Message], int]:
    """And the number of the first that may be trained on."""

    def listed(name: str, role: str) -> list[Message]:
        given = [{"role": role, "content": record[name]}] if isinstance(record[name], str) else record[name]
        messages = [{key: value for key, value in message.items() if value is not None} for message in given]
        for message in messages:
            content = message.get("content", "")
            message["content"] = content if isinstance(content, str) else "".join(part["text"] for part in content)
        return messages

    if record.get("messages") is not None:
        before, trained = [], listed("messages", "")
    else:
        before, trained = listed("prompt", "user"), listed("completion", "assistant")
    if isinstance(record.get("system"), str) and all(message["role"] != "system" for message in before + trained):
        before.insert(0, {"role": "system", "content": record["system"]})
    return before + trained, len(before)


def _texts(messages: list[Message], variables: Variables, template: ChatTemplate) -> list[str]:
    prompt, text = template.render(messages[:-1], variables, asks=True), template.render(messages, variables)
    if text.startswith((prompt, template.render(messages[:-1], variables))):
        return [prompt, text]
    spoken = [message for message in messages if message.get("role") != "system"]
    if not 1 < len(spoken) < len(messages):
        raise TemplateError("version 0.1.0 could not tell this conversation's turns apart.")
    bare_prompt, bare_text = _texts(spoken, variables, template)
    return [prompt, prompt + bare_text.removeprefix(bare_prompt)]
