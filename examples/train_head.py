"""Trains an EAGLE-3 draft head for a model that has none, to be exported with `ortops export --draft`."""

import argparse
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from ortops.export import EagleHead

DRAFTS = 4  # the draft head learns to go on from its own states this far


def standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    return sorted(path for path in root.rglob("*.py") if "site-packages" not in path.relative_to(root).parts)


def read_tokens(tokenizer: Any, files: Sequence[Path]) -> Tensor:
    texts = [file.read_text(encoding="utf-8", errors="replace") for file in files]
    return torch.cat([torch.tensor(ids, dtype=torch.int64) for ids in tokenizer(texts).input_ids])


def train(
    module: torch.nn.Module,
    loss_of: Callable[[Tensor], Tensor],
    tokens: Tensor,
    shape: tuple[int, int],
    seconds: float,
) -> None:
    """On random windows [batch, length] of the tokens. The learning rate rises and falls with the clock."""
    batch, length = shape
    if len(tokens) < length:
        raise ValueError(f"the text has {len(tokens)} tokens, expected at least {length}")
    windows, on_gpu = tokens.unfold(0, length, 1), tokens.is_cuda
    optimiser = torch.optim.AdamW(module.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=on_gpu)
    start, steps, done = time.perf_counter(), 0, 0.0
    while done < 1:
        optimiser.param_groups[0]["lr"] = 1.5e-3 * min((steps + 1) / 50, 1 - done)
        with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
            loss = loss_of(windows[torch.randint(len(windows), [batch], device=tokens.device)])
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
        steps, done = steps + 1, (time.perf_counter() - start) / seconds
        if steps % 100 == 0 or done >= 1:
            print(f"{type(module).__name__}, step {steps}: loss {loss.item():.3f}", file=sys.stderr)


def draft_loss(head: EagleHead, model: Any, ids: Tensor) -> Tensor:
    """How far the draft head's distributions are from the model's, along a chain from every position."""
    with torch.no_grad():
        target = model(ids, output_hidden_states=True, use_cache=False)
        wanted = target.logits.float().log_softmax(-1)
    count, cache, losses = ids.shape[1] - DRAFTS, dict[int, Tensor](), []
    states, positions = (
        head.features(model, target.hidden_states)[:, :count],
        torch.arange(count, device=ids.device),
    )
    mask = positions <= positions[:, None]
    for depth in range(DRAFTS):
        ahead = slice(depth + 1, depth + 1 + count)
        states, logits = head(model, states, ids[:, ahead], positions + depth, mask, cache)
        losses.append(
            F.kl_div(logits.float().log_softmax(-1), wanted[:, ahead], reduction="sum", log_target=True)
        )
        mask = torch.cat([mask, positions == positions[:, None]], 1)  # a draft also sees its own chain
    return torch.stack(losses).mean() / (len(ids) * count)


def train_head(model: Any, tokens: Tensor, shape: tuple[int, int], seconds: float) -> EagleHead:
    head = EagleHead.for_model(model.eval().requires_grad_(False))
    train(head, lambda ids: draft_loss(head, model, ids), tokens.to(model.device), shape, seconds)
    return head


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("head", type=Path, help="the folder to write")
    parser.add_argument(
        "--text",
        type=Path,
        nargs="+",
        help="best, the model's own answers (default: Python's standard library)",
    )
    parser.add_argument("--seconds", type=float, default=120, help="default: 120")
    parser.add_argument("--batch", type=int, default=8, help="default: 8")
    parser.add_argument("--length", type=int, default=512, help="tokens of a sample (default: 512)")
    arguments = parser.parse_args()
    if min(arguments.seconds, arguments.batch, arguments.length - DRAFTS) <= 0:
        parser.error(f"--seconds and --batch must be positive, and --length above {DRAFTS}")
    if arguments.head.exists() and (arguments.head.is_file() or any(arguments.head.iterdir())):
        parser.error(f"{arguments.head} is in use: choose a new folder")
    transformers.logging.set_verbosity_error()
    tokens = read_tokens(
        transformers.AutoTokenizer.from_pretrained(arguments.model), arguments.text or standard_library()
    )
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    train_head(model, tokens, (arguments.batch, arguments.length), arguments.seconds).save_pretrained(
        arguments.head
    )
    print(f"Now: ortops export {arguments.model} FOLDER --draft {arguments.head}")


if __name__ == "__main__":
    main()
