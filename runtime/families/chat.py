"""Text to a text model's prompt."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

import torch
from torch import Tensor

from ...artifacts.errors import Error
from ...artifacts.manifest import Prompt
from ..settings.kinds import TokenValues
from ..settings.reading import names_of
from ..text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jinja2 import Template
    from jinja2.nodes import Node
    from jinja2.parser import Parser


class ChatPrompts:
    """A text model's own chat template, rendered in Jinja's sandbox."""

    settings = names_of(TokenValues, text_only=True)

    def __init__(self, prompt: Prompt, tokenizer: Tokenizer) -> None:
        self._prompt = prompt
        self._tokenizer = tokenizer

    def rows(
        self, text: str, system: str | None = None, chat: bool | None = None, thinking: bool | None = None
    ) -> Tensor:
        """The prompt's ids [rows, 1], for checked settings.

        `chat` defaults to whether the model has a template. Without it the model continues the text as it stands.
        """
        template = self._prompt.chat_template
        if chat is None:
            chat = template is not None
        if thinking is not None and not (chat and "enable_thinking" in (template or "")):
            raise Error("thinking needs a chat template that can switch it, and none is in use. Leave it out.")
        if chat and template is None:
            raise Error("This model has no chat template. Leave out chat, and it continues the text as it stands.")
        if not chat:
            if system is not None:
                raise Error("A system message needs a chat template, and none is in use. Put it in the prompt itself.")
            ids = self._tokenizer.encode(text, mark=True)
        else:
            turns = [("user", text)] if system is None else [("system", system), ("user", text)]
            messages = [{"role": role, "content": words} for role, words in turns]
            switches = {} if thinking is None else {"enable_thinking": bool(thinking)}
            ids = self._tokenizer.encode(self._render(messages, self._prompt.special_tokens | switches))
        return torch.tensor(ids, dtype=torch.int64).view(-1, 1)

    def _render(self, messages: list[dict[str, str]], variables: Mapping[str, object]) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, **variables)
        except Exception as error:  # a template is a program, and can fail in any way
            raise Error(f"The model's chat template failed: {error}. Pass chat=False (--raw) to do without.") from error

    @cached_property
    def _template(self) -> "Template":
        from jinja2.ext import Extension, loopcontrols
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        class Generation(Extension):
            """Templates for training mark the answers with this tag, which changes no text."""

            tags = {"generation"}  # noqa: RUF012

            def parse(self, parser: "Parser") -> "list[Node]":
                next(parser.stream)
                return parser.parse_statements(("name:endgeneration",), drop_needle=True)

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        # Templates are written against these options and helpers.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, Generation]
        )
        jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        jinja.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        jinja.globals |= {"tools": None, "documents": None}
        return jinja.from_string(self._prompt.chat_template or "")
