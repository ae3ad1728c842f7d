"""The one registry, which maps a class of transformers to its family."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ortops.export.built.description import Decoder

Describe = Callable[[Any], Decoder]


class Family(NamedTuple):
    describe: Describe
    settings: frozenset[str]  # of its config, beside those that all families share


FAMILIES: dict[str, Family] = {}


def family(*architectures: str, follows: str = "", harmless: str = "") -> Callable[[Describe], Describe]:
    """Registers a function that describes the models of these classes.

    It `follows` some settings of their configs, by reading them or what transformers has built from them.
    The `harmless` ones change no logit in inference. Any other is refused, unless it has its default.
    """

    def register(describe: Describe) -> Describe:
        settings = frozenset(f"{follows} {harmless}".split())
        FAMILIES.update(dict.fromkeys(architectures, Family(describe, settings)))
        return describe

    return register
