"""The process in which `runtime.first_check` has a build's golden results replayed. It needs only the base install."""

import os
import sys
from pathlib import Path

import msgspec
import torch

from ...artifacts.bundle import Bundle
from ...artifacts.errors import Error
from ...artifacts.manifest import Check
from ...runtime.execution.loader import compiled_executor
from ...runtime.first_check import Question
from .golden import Golden


def answer(question: Question) -> list[Check] | str:
    bundle = Bundle(Path(question.root), question.manifest)
    try:
        executor = compiled_executor(bundle, question.build, torch.device(question.device), checking=True)
        return Golden.read(bundle).replay(executor)
    except Error as error:
        return str(error)


def main() -> None:
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # whatever a library prints stays out of the answer
        answers.write(msgspec.json.encode(answer(msgspec.json.decode(sys.stdin.buffer.read(), type=Question))))


if __name__ == "__main__":
    main()
