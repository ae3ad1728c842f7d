"""What an export fused, what it left, and how close it came to its source."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import onnx

from ortops import _C
from ortops.formats import GRADIENT_SUFFIX, guards
from ortops.formats.inspection import walk_nodes


class Left(NamedTuple):
    """A layer that stayed standard ONNX, or was not quantised."""

    module: str
    kind: str
    reason: str


class Change(NamedTuple):
    """What quantisation did to a measure."""

    before: float
    after: float
    sample: str  # what it was measured on


@dataclass
class Report:
    path: Path
    fused: Counter[str] = field(default_factory=Counter)  # like "Linear+gelu" and "LayerNorm+residual"
    standard: Counter[str] = field(default_factory=Counter)  # by ONNX op type
    left: list[Left] = field(default_factory=list)
    imported: list[str] = field(default_factory=list)  # what became of a quantised checkpoint
    unapplied: dict[str, object] = field(default_factory=dict)  # the checkpoint's saved generation settings
    ranges: list[str] = field(default_factory=list)  # conditions on the sizes, which the file enforces
    checked_on: str | None = None
    errors: dict[str, float] = field(default_factory=dict)  # for each output, the worst relative error
    checked_examples: int = 0
    checked_length: int = 0  # of the longest dynamic axis among them
    checked_text: bool = False  # whether their tokens were those of a text
    unchecked: list[str] = field(default_factory=list)  # what was out of the check's reach
    quality: dict[str, Change] = field(default_factory=dict)  # "perplexity", or "error of " each output

    def count_nodes(self, model: onnx.ModelProto) -> None:
        for node in walk_nodes(model.graph.node):
            if node.name.startswith(guards.NODE_PREFIX):
                continue
            if node.domain != _C.DOMAIN:
                self.standard[node.op_type] += 1
                continue
            inputs = zip(_C.OPS[node.op_type].inputs, node.input, strict=False)
            extras = [
                argument.name
                for argument, name in inputs
                if name and argument.name in ("residual", "up_scale")
            ]
            extras += [a.s.decode() for a in node.attribute if a.name == "activation" and a.s != b"none"]
            self.fused["+".join([node.op_type, *extras])] += 1

    def __str__(self) -> str:
        def listed(counts: Counter[str]) -> str:
            return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "nothing"

        lines = [
            f"wrote     {self.path}",
            f"fused     {listed(self.fused)}",
            f"standard  {listed(self.standard)}",
        ]
        for (kind, reason), count in Counter((left.kind, left.reason) for left in self.left).items():
            first = next(left.module for left in self.left if (left.kind, left.reason) == (kind, reason))
            lines.append(f"left      {count} {kind}, such as {first}: {reason}")
        lines += [f"imported  {note}" for note in self.imported]
        lines += [f"range     {condition}" for condition in self.ranges]
        if self.unapplied:
            settings = ", ".join(f"{name}={value!r}" for name, value in self.unapplied.items())
            lines.append(f"unapplied the checkpoint's generation settings {settings}")
        gradients = sorted(
            (name for name in self.errors if name.endswith(GRADIENT_SUFFIX)), key=self.errors.__getitem__
        )
        errors = ", ".join(
            f"{name} {error:.1e}" for name, error in self.errors.items() if name not in gradients
        )
        if gradients:
            errors += f", gradients up to {self.errors[gradients[-1]]:.1e} ({gradients[-1]})"
        examples = f"{self.checked_examples} example{'s' * (self.checked_examples != 1)}"
        examples += " of text" * self.checked_text + f" up to a size of {self.checked_length}" * bool(
            self.checked_length
        )
        checked = f"on {self.checked_on}, {examples}; relative error: {errors}"
        lines.append(f"checked   {checked if self.checked_on else 'no'}")
        lines += [f"unchecked {note}" for note in self.unchecked]
        for name, (before, after, sample) in self.quality.items():
            figures = (
                f"{before:.3f} before, {after:.3f} after ({after / before - 1:+.1%})"
                if name == "perplexity"
                else f"{before:.1e} before, {after:.1e} after"
            )
            lines.append(f"quality   {name}: {figures}, on {sample}")
        return "\n".join(lines)
