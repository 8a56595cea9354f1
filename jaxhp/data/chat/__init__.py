"""From a record to the sequences that train on it: `messages` reads, `turns` checks, and `sequences` joins."""

from jaxhp.data.chat.template import ChatTemplate

__all__ = ["ChatTemplate"]
