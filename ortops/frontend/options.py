"""The options of `generate` and `stream`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self


@dataclasses.dataclass(frozen=True)
class Options:
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    eos_token_ids: Sequence[int] | None = None
    chat: bool = False
    tools: Sequence[Mapping[str, Any]] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    decoder_prompts: Any = None
    language: str | None = None
    task: str | None = None
    tree: Any = None

    @classmethod
    def of(cls, method: str, given: Mapping[str, Any]) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in given if name not in names]:
            raise TypeError(
                f"{method}() has no option {', '.join(map(repr, unknown))}; "
                f"its options are max_new_tokens, temperature, {', '.join(names)}"
            )
        return cls(**given)

    def stops(self) -> list[str]:
        stop: Any = () if self.stop is None else self.stop
        stops = [stop] if isinstance(stop, str) or not hasattr(stop, "__iter__") else list(stop)
        if not all(isinstance(text, str) and text for text in stops):
            raise ValueError(f"stop is {self.stop!r}, expected strings that are not empty")
        return stops
