"""Text to prompt rows, for each family."""

import json
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..artifacts.errors import Error
from ..artifacts.manifest import Plan
from .tokenizer import Tokenizer


class NanoPrompts:
    """MOSS-TTS-Nano's template. Each string is encoded by itself, since joined they would give other ids."""

    _FIELDS = ("Instruction", "Tokens", "Quality", "Sound Event", "Ambient Sound", "Language")

    def __init__(self, plan: Plan, tokenizer: Tokenizer) -> None:
        assert plan.decoder.frames is not None
        self._ids, self._encode = plan.prompt.ids, tokenizer.encode
        self._pad, self._columns = plan.decoder.frames.pad_code, len(plan.decoder.columns)
        start, end = self._ids["im_start"], self._ids["im_end"]
        self._head = self._text(start, "user\n", "<user_inst>\n- Reference(s):\n")
        self._fields = self._text("".join(f"\n- {name}:\nNone" for name in self._FIELDS) + "\n- Text:\n")
        self._tail = self._text("\n</user_inst>", end, "\n", start, "assistant\n", self._ids["audio_start"])

    def rows(self, text: str, reference: Tensor | None = None, transcript: str | None = None) -> Tensor:
        """With `reference` codes alone the voice is cloned; with their transcript too, the clip is continued."""
        if reference is not None and transcript is None:
            frames = self._audio("audio_user_slot", reference)
            voice = [self._text(self._ids["audio_start"]), frames, self._text(self._ids["audio_end"])]
        else:
            voice = [self._text("None")]
        parts = [self._head, *voice, self._fields, self._text((transcript or "") + text), self._tail]
        if reference is not None and transcript is not None:
            parts.append(self._audio("audio_assistant_slot", reference))
        return torch.cat(parts)

    def _text(self, *pieces: str | int) -> Tensor:
        ids = [token for piece in pieces for token in (self._encode(piece) if isinstance(piece, str) else [piece])]
        rows = torch.full((len(ids), self._columns), self._pad)
        rows[:, 0] = torch.tensor(ids, dtype=torch.int64)
        return rows

    def _audio(self, slot: str, codes: Tensor) -> Tensor:
        rows = self._text(*[self._ids[slot]] * len(codes))
        rows[:, 1 : 1 + codes.shape[1]] = codes[:, : self._columns - 1]
        return rows


class ChatPrompts:
    """A text model's own chat template, rendered in Jinja's sandbox."""

    def __init__(self, plan: Plan, tokenizer: Tokenizer) -> None:
        self._prompt, self._tokenizer = plan.prompt, tokenizer

    def rows(self, text: str, system: object = None, chat: object = None) -> Tensor:
        """`chat` defaults to whether the model has a template. Without it the model continues the text as it stands."""
        if not isinstance(chat, bool | None) or not isinstance(system, str | None):
            raise Error("chat must be True or False, and system must be text.")
        if chat and self._prompt.chat_template is None:
            raise Error("This model has no chat template. Leave out chat, and it continues the text as it stands.")
        if chat is False or self._prompt.chat_template is None:
            if system is not None:
                raise Error("A system message needs a chat template, and none is in use. Put it in the prompt itself.")
            ids = self._tokenizer.encode(text, mark=True)
        else:
            turns = [("user", text)] if system is None else [("system", system), ("user", text)]
            ids = self._tokenizer.encode(self._render([{"role": role, "content": words} for role, words in turns]))
        return torch.tensor(ids, dtype=torch.int64).view(-1, 1)

    def _render(self, messages: list[dict[str, str]]) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, **self._prompt.special_tokens)
        except Exception as error:  # a template is a program, and can fail in any way
            raise Error(f"The model's chat template failed: {error}. Pass chat=False (--raw) to do without.") from error

    @cached_property
    def _template(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        # Templates are written against these options and helpers.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        jinja.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        jinja.globals |= {"tools": None, "documents": None}
        return jinja.from_string(self._prompt.chat_template or "")


BUILDERS: dict[str, type[NanoPrompts] | type[ChatPrompts]] = {"moss-tts-nano": NanoPrompts, "chat": ChatPrompts}
