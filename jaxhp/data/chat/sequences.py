"""The sequences that train on a conversation: as few as hold each trained turn whole.

The plain way is to render the conversation up to each turn, and to keep the last text for as long as the earlier turns
are still in it. That takes quadratic time. So a long conversation is rendered in excerpts, and each excerpt's addition
is written to the end of the text. If the result is not what the template makes of the whole, the plain way is taken.
"""

import io
import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from jaxhp.data.chat.messages import Conversation, Turn
from jaxhp.data.chat.targets import Rendering, tokenized
from jaxhp.data.chat.template import ChatTemplate, TemplateError
from jaxhp.data.chat.turns import LeftOut, Place, Renderer, agreement

_SHORT = 8  # messages, up to which the plain way is as quick
_LONGEST_LEAD = 64  # characters that a template may add between the generation prompt and an earlier turn


@dataclass
class _Draft:
    """A text, which ends with the last turn that it trains on."""

    following: int  # of the trained turns, the first that it has not dealt with
    last: int | None = None  # the number of the message that it ends with
    text: io.StringIO = field(default_factory=io.StringIO)
    places: list[Place] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)


class Sequences:
    """Iterates over them. Once that has ended, `left_out` counts the trained turns that none holds, by the reason."""

    def __init__(self, conversation: Conversation, template: ChatTemplate) -> None:
        self._turns, self._template = conversation.turns, template
        self._renderer = Renderer(template, conversation.variables)
        self.trained = [number for number, turn in enumerate(self._turns) if turn.is_trained]
        self.left_out: Counter[str] = Counter()
        roles = [turn.message["role"] for turn in self._turns]
        self._instructions = len(list(itertools.takewhile(("system", "developer").__contains__, roles)))
        # For each message, the user's turn that began its round.
        asked = (number if role == "user" else self._instructions for number, role in enumerate(roles))
        self._rounds = list(itertools.accumulate(asked, max))

    def __iter__(self) -> Iterator[Rendering]:
        following = 0
        while following < len(self.trained):
            draft = self._from_excerpts(following) or self._draft(following, in_excerpts=False)
            following = draft.following
            self.left_out += draft.left_out
            turns = [place.targets() for place in draft.places]
            if turns and (rendering := tokenized(draft.text.getvalue(), turns, self._template.tokenizer)).targets:
                yield rendering

    def _from_excerpts(self, first: int) -> _Draft | None:
        if self.trained[-1] < _SHORT:
            return None
        with suppress(TemplateError):
            draft = self._draft(first, in_excerpts=True)
            if draft.last is None or draft.text.getvalue() == self._renderer.text(self._turns[: draft.last + 1]):
                return draft
        return None

    def _draft(self, first: int, in_excerpts: bool) -> _Draft:
        """Takes the trained turns from `first` on, until one would rewrite another."""
        draft, old = _Draft(first), ""
        checked = self.trained[first - 1] if first else 0  # the messages before it were found in a prompt
        for number in self.trained[first:]:
            try:
                if in_excerpts and checked not in (0, draft.last):  # a turn that is left out needs no more than this
                    self._renderer.locate(self._excerpt(checked, number), number - checked)
                turns = self._excerpt(draft.last, number) if in_excerpts else self._turns[: number + 1]
                new, place = self._renderer.locate(turns, number - checked)
            except LeftOut as reason:
                count = len(self.trained) - draft.following if reason.lasts else 1
                draft.left_out[str(reason)] += count
                draft.following += count
                if reason.lasts:
                    break
                checked = number
                continue
            except TemplateError:
                if number > self._instructions or number == self.trained[-1]:
                    raise
                draft.left_out["the chat template refuses the opening turn without those that follow"] += 1
                draft.following += 1
                continue
            if in_excerpts and draft.last is not None:
                old = self._renderer.text(turns[: draft.last - number])
            if not self._extend(draft, old, new, place):
                break
            draft.following, draft.last, checked, old = draft.following + 1, number, number, new
        return draft

    def _excerpt(self, last: int | None, number: int) -> list[Turn]:
        """The messages up to `number` on which the text that follows message `last` is likely to depend."""
        if last is None:
            return self._turns[: number + 1]
        asked, instructions = self._rounds[last], self._turns[: self._instructions]
        goes_on = number + 1 < len(self._turns) and self._rounds[number + 1] == asked
        if goes_on and last > asked:  # templates rewrite a round of tool calls only once it is over
            return [*instructions, self._turns[asked], *self._turns[last : number + 1]]
        return [*instructions, *self._turns[asked : number + 1]]

    def _extend(self, draft: _Draft, old: str, new: str, place: Place) -> bool:
        """Replaces `old`, with which the draft ends, by `new`, unless that would lose one of the draft's turns."""
        offset, same = draft.text.tell() - len(old), agreement(old, new)
        changed = list(itertools.takewhile(lambda one: one.stop > offset + same, reversed(draft.places)))
        moved, in_old, in_new = [], same, same
        for was in (one.moved(-offset) for one in reversed(changed)):
            if offset + same < 0 or not (now := self._found_again(was, old, new, in_old, in_new)):
                return False
            moved.append(now.moved(offset))
            in_old, in_new = was.stop, now.stop
        draft.places[len(draft.places) - len(changed) :] = [*moved, place.moved(offset)]
        draft.text.seek(max(offset + same, 0))
        draft.text.truncate()
        draft.text.write(new[same:])
        return True

    def _found_again(self, was: Place, old: str, new: str, in_old: int, in_new: int) -> Place | None:
        """A turn's place in `new`, if only the template's own words about it changed, as an empty <think> may go.

        `in_old` and `in_new` are a place that the two texts share.
        """
        shift = in_new - in_old
        differs = in_old + agreement(old[in_old : was.stop], new[in_new : was.stop + shift])
        if differs == was.stop:
            return was.moved(shift)
        if differs < was.opening:
            return None
        said, core = old[was.core : was.stop], min(differs, was.core) + shift
        for kept in said, said.removesuffix(self._template.ending), said.rstrip():
            reach = was.core + shift + (_LONGEST_LEAD if differs <= was.core else 0) + len(kept)
            if kept and (found := new.find(kept, core, reach)) >= 0:
                start = min(was.start, differs) + shift
                return Place(was.opening + shift, start, found, found + len(kept), was.masked)
        return None
