"""From a prompt to tokens, and from tokens to text."""

import datetime
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import tokenizers

from ...errors import ArgumentError, FileError
from ..manifest import Generation


class _GenerationTag(jinja2.ext.Extension):
    """Templates mark the assistant's words with it for training. It adds nothing to the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def rendered_chat(template: str, messages: Sequence[Mapping[str, str]], special: Mapping[str, str]) -> str:
    """With the settings and the names that transformers gives a template."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = lambda x, **options: json.dumps(x, **{"ensure_ascii": False} | options)
    names: dict[str, Any] = {"messages": messages, "add_generation_prompt": True, **special}
    names |= {"tools": None, "documents": None}
    names |= {"raise_exception": _fail, "strftime_now": datetime.datetime.now().strftime}
    try:
        return sandbox.from_string(template).render(names)
    except Exception as error:
        raise ArgumentError(f"the chat template failed: {error}") from None


class Text:
    def __init__(self, saved: Generation) -> None:
        if saved["tokenizer"] is None:
            raise FileError("the file has no tokenizer; save it with lm.save(path, tokenizer=tokenizer)")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(saved["tokenizer"])
        except Exception as error:
            raise FileError(f"cannot read the file's tokenizer: {error}") from None
        # transformers leaves the settings of its last call in a tokenizer.
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._saved = saved

    def encode(self, prompt: str, as_chat: bool = True, system: str | None = None) -> list[int]:
        template = self._saved["chat_template"] if as_chat else None
        if template is None:
            if system is not None:
                raise ArgumentError("a system message needs a chat template, and none is in use")
            return self._tokenizer.encode(prompt).ids
        messages = [] if system is None else [{"role": "system", "content": system}]
        messages.append({"role": "user", "content": prompt})
        chat = rendered_chat(template, messages, self._saved["special_tokens"])
        return self._tokenizer.encode(chat, add_special_tokens=False).ids

    def _added(self, earlier: Sequence[int], new: Sequence[int]) -> str:
        before, whole = self._tokenizer.decode(earlier), self._tokenizer.decode([*earlier, *new])
        # One bad byte can turn the bytes before it into replacement characters too.
        return whole[len(before) :] if whole.startswith(before) else self._tokenizer.decode(new)

    def pieces(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text, in whole characters. The tokens that it comes `after` decide on a leading space.

        The package's DecodeStream raises on bad bytes, and cannot give what it holds at the end.
        """
        held: list[int] = []
        for token in tokens:
            held.append(token)
            if (piece := self._added(after, held)) and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
                yield piece
                after, held = held, []
        if piece := self._added(after, held):
            yield piece
