"""An export's tokenizer and chat template."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from ortops import environment
from ortops.generation.folder import damaged

_TEMPLATE_FILE = "chat_template.jinja"
_INSTALL = "install ortops with its [text] extra"


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"the chat template refuses the conversation: {message}")


class Text:
    """Opens its files on first use, so that token ids need no further package."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.has_tokenizer = (folder / "tokenizer.json").exists()
        self.has_template = (folder / _TEMPLATE_FILE).exists()

    @functools.cached_property
    def tokenizer(self) -> Any:
        path = self._folder / "tokenizer.json"
        if not self.has_tokenizer:
            raise FileNotFoundError(f"text needs {path}, which does not exist: use token ids")
        if not (environment.package_version("tokenizers") or "").startswith("0."):
            raise RuntimeError(f"text needs tokenizers, below version 1: {_INSTALL}")
        from tokenizers import Tokenizer

        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises the bare class
            raise damaged(path, error) from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @functools.cached_property
    def _template(self) -> Any:
        """With the settings and the names that Hugging Face's templates are written for."""
        if not self.has_template:
            raise ValueError(f"{self._folder} has no chat template: give it plain text")
        try:
            import jinja2.sandbox
        except ModuleNotFoundError as error:
            raise RuntimeError(f"chat templates need jinja2: {_INSTALL}") from error
        engine = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        engine.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        names: dict[str, Any] = {
            "raise_exception": _refuse,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }
        path = self._folder / "tokenizer_config.json"
        try:
            for name, token in json.loads(path.read_bytes()).items():
                if name.endswith("_token") and isinstance(token, str | dict):
                    names[name] = token["content"] if isinstance(token, dict) else token
            path = self._folder / _TEMPLATE_FILE
            # These tags only mark text for training.
            source = re.sub(
                r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", path.read_text("utf-8-sig")
            )
            return engine.from_string(source, names)
        except (ValueError, KeyError, AttributeError, jinja2.TemplateError) as error:
            raise damaged(path, error) from error

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text).ids)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        text = self._template.render(
            messages=messages, tools=None, documents=None, add_generation_prompt=True
        )
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))
