"""Prints an answer as it comes: its reasoning dimmed, then its text, then its speed."""

import time
from typing import Self

import typer

from splitserve.cli.ask import CUT_OFF
from splitserve.protocol.records import Message, Reply
from splitserve.protocol.terminal import printable


class ShownAnswer:
    """The text goes to stdout, and all else to stderr."""

    def __init__(self, context: int) -> None:
        self.text = self._reasoning = ""
        self._context = context
        self._asked = self._first_at = self._last_at = time.monotonic()
        self._tokens = self._first_tokens = 0
        self._last = Reply()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.text:
            print(flush=True)
        elif self._reasoning:
            _aside("\n")
        if self._last.finish_reason == "length":
            _aside(f"{CUT_OFF}\n")
        if self._last.finish_reason == "abort":
            _aside("The server's operator ended the answer.\n")
        if self._tokens:
            _aside(f"[{self._speed()}]\n\n")

    def add(self, reply: Reply) -> None:
        self._last, self._last_at = reply, time.monotonic()
        if not self._tokens:
            self._first_at, self._first_tokens = self._last_at, len(reply.token_ids)
        self._tokens += len(reply.token_ids)
        if reasoning := reply.reasoning if self._reasoning else reply.reasoning.lstrip():
            self._reasoning += reasoning
            _aside(reasoning)
        # Many models open with a space, which belongs to the template's last line.
        if text := reply.text if self.text else reply.text.lstrip(" "):
            if self._reasoning and not self.text:
                _aside("\n" if self._reasoning.endswith("\n") else "\n\n")
            self.text += text
            print(printable(text), end="", flush=True)

    def message(self) -> Message:
        return Message("assistant", (self.text,), reasoning=self._reasoning)

    def _speed(self) -> str:
        facts = [f"{self._tokens} token{'s' * (self._tokens > 1)}"]
        if seconds := self._last_at - self._first_at:
            facts.append(f"{(self._tokens - self._first_tokens) / seconds:.1f} tokens/s")
        facts.append(f"first after {self._first_at - self._asked:.2f} s")
        if usage := self._last.usage:
            used = usage.prompt_tokens + usage.completion_tokens
            facts.append(f"context {used} of {self._context}")
        return ", ".join(facts)


def _aside(text: str) -> None:
    typer.secho(printable(text), nl=False, err=True, dim=True)
