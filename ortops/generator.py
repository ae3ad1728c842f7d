"""`ortops.Generator`: the generation loop."""

import logging
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np

from ortops import formats
from ortops.distributed.mesh import Mesh
from ortops.formats.generation import ENCODER_FILE, TEMPLATE_FILE, damaged, decoder_file, read_settings
from ortops.frontend.completion import Completion, Piece
from ortops.frontend.limits import MOST_TOKENS
from ortops.frontend.options import Options
from ortops.frontend.prompts import Batch, PromptReader
from ortops.frontend.speech import UNKNOWN_LANGUAGE
from ortops.frontend.text import Text
from ortops.generation.batch_state import BatchState, BatchStatePool, Model
from ortops.generation.device import Device
from ortops.generation.drafter import Drafter
from ortops.generation.encoder_session import EncoderSession
from ortops.generation.sampling import Sampler, require_integer
from ortops.generation.speculation import Speculation, SpeculativeBatchState
from ortops.generation.statistics import Statistics, Traffic
from ortops.generation.trees import Trees, plan_trees, usual_nodes
from ortops.runtime.environment import CUDA
from ortops.runtime.session import Provider, choose_providers

_USUAL_NEW_TOKENS = 64


def _mesh_for(folder: Path, ranks: int, providers: Sequence[Provider] | None) -> Mesh:
    """The connected one, or else one that stays connected until the process ends."""
    if Mesh.connected is None:
        try:
            mesh = Mesh(tp=ranks)
        except ValueError as error:
            raise ValueError(f"{folder} is sharded. {error}") from error
        if providers is None:
            return mesh.connect()
        gpu = choose_providers(providers, cuda_graph=False).get(CUDA)
        return mesh.connect("cpu" if gpu is None else f"cuda:{gpu.get('device_id', 0)}")
    if Mesh.connected.tp != ranks:
        raise ValueError(f"{folder} is sharded for tp={ranks}, and {Mesh.connected} is connected")
    return Mesh.connected


class Generator:
    """Generates from a folder that `export_pretrained` wrote.

    `providers` is as for `InferenceSession`. On a GPU a step is a CUDA graph, unless `cuda_graph=False`.
    `max_length` limits the tokens in a prompt's KV cache; by default the model's positions do. Prefill takes
    `chunk_tokens` at a time, counted over the batch. With `kernels=False` stock ONNX Runtime runs the bodies.
    A folder's draft head is used, unless `draft=False`; `draft=True` insists on one.
    A sharded folder runs under torchrun, and every rank must make the same calls.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        providers: Sequence[Provider] | None = None,
        cuda_graph: bool | None = None,
        *,
        max_length: int | None = None,
        chunk_tokens: int = 2048,
        kernels: bool = True,
        draft: bool | None = None,
    ) -> None:
        folder = formats.whole_export(Path(folder))
        self._settings = settings = read_settings(folder)
        self.chunk_tokens = require_integer("chunk_tokens", chunk_tokens, 1)
        self.max_length = settings.max_length
        if max_length is not None:
            self.max_length = require_integer("max_length", max_length, 1)
            if max_length > (settings.max_length or max_length):
                raise ValueError(
                    f"max_length is {max_length}, and the model has {settings.max_length} positions"
                )
        if settings.tp > 1 and not kernels:
            raise ValueError(f"{folder} is sharded, and its all-reduces need the kernels")
        self.draft = settings.draft_weight_bytes is not None and (draft is None or bool(draft))
        if draft and not self.draft:
            raise ValueError(f"{folder} has no draft head: export the model with one (--draft)")
        self._mesh = _mesh_for(folder, settings.tp, providers) if settings.tp > 1 else None
        providers = self._mesh.providers if self._mesh and providers is None else providers

        device = Device(providers, bool(cuda_graph))
        path = folder / decoder_file(self._mesh.tp_rank if self._mesh else 0, settings.tp)
        model = Model(device, path, cuda_graph, kernels)
        if model.outputs["logits"].axes[1] != settings.vocab_size:
            raise damaged(folder, f"{path.name} is of another model")
        self._states, self.session, self.cuda_graph = BatchStatePool(model), model.session, model.cuda_graph
        self._drafter = Drafter(model, folder, self.max_length) if self.draft else None
        has_encoder = settings.decoder_start_token_id is not None
        self._encoder = EncoderSession(device, folder / ENCODER_FILE, kernels) if has_encoder else None
        features = self._encoder.features if self._encoder else None
        self._text = Text(folder)
        self._reader = PromptReader(folder, settings, self._text, features, self.max_length)
        self.has_tokenizer, self.has_chat_template = (
            self._text.has_tokenizer,
            (folder / TEMPLATE_FILE).exists(),
        )
        self.takes_audio = features is not None
        self.statistics = Statistics()  # of the latest call

    def generate(
        self, prompts: Any, max_new_tokens: int | None = None, temperature: float = 0.0, **options: Any
    ) -> Any:
        """What follows each prompt: a text for a text, and ids for ids. The options are those of `stream`."""
        batch, pieces = self._start(prompts, max_new_tokens, temperature, Options.of("generate", options))
        found: list[list[Piece]] = [[] for _ in batch.prompts]
        for piece in pieces:
            found[piece.prompt].append(piece)
        results = [
            "".join(piece.text for piece in row) if batch.wants_text else [piece.token for piece in row]
            for row in found
        ]
        return results[0] if batch.is_lone else results

    def stream(
        self, prompts: Any, max_new_tokens: int | None = None, temperature: float = 0.0, **options: Any
    ) -> Iterator[Piece]:
        """Each new token of each prompt, as it comes. A prompt is a text, a list of messages, or token ids.

        `max_new_tokens` is 64 by default, and for Whisper all that its positions hold.
        Options: `top_k`, `top_p` and `seed` for a temperature above 0; `stop`, a string or several;
        `eos_token_ids` in place of the model's; `chat=True` to send texts through the chat template,
        which gets `tools` and the variables in `chat_template_kwargs`.
        Encoder-decoders take `decoder_prompts`, and Whisper `language` and `task`.
        With a draft head, `tree` is a DynamicTree, a StaticTree, paths, or paths for each prompt.
        """
        return self._start(prompts, max_new_tokens, temperature, Options.of("stream", options))[1]

    def logits(
        self,
        prompts: Any,
        *,
        chat: bool = False,
        tools: Any = None,
        chat_template_kwargs: Any = None,
        decoder_prompts: Any = None,
    ) -> list[Any]:
        """For each prompt, fp32 [tokens, vocabulary]: the logits after each token that the decoder reads."""
        options = Options(
            chat=chat, tools=tools, chat_template_kwargs=chat_template_kwargs, decoder_prompts=decoder_prompts
        )
        batch = self._reader.read(prompts, options)
        if not batch.prompts:
            return []
        with self._states.lend(len(batch.prompts), max(map(len, batch.prompts)), batch.source) as state:
            self._read_source(batch, state)
            return state.of_every_token("logits", batch.prompts, self.chunk_tokens)

    def close(self) -> None:
        """Frees the KV cache and the CUDA graphs that are kept for the next call."""
        self._states.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(
        self, prompts: Any, max_new_tokens: int | None, temperature: float, options: Options
    ) -> tuple[Batch, Iterator[Piece]]:
        """Checks everything at once, and leaves the work to the iterator."""
        if max_new_tokens is not None:
            max_new_tokens = require_integer("max_new_tokens", max_new_tokens, 0)
            if not self.max_length and max_new_tokens > MOST_TOKENS:
                raise ValueError(
                    f"max_new_tokens is {max_new_tokens}, and the limit is {MOST_TOKENS} for a model without "
                    "a last position: lower it, or set max_length"
                )
        batch, seed = self._reader.read(prompts, options), options.seed
        if seed is None:
            seed = self._mesh.from_first(secrets.randbits(64)) if self._mesh else secrets.randbits(64)
        sampler = Sampler(len(batch.prompts), temperature, options.top_k, options.top_p, seed)
        counts = [self._usual_count(p) if max_new_tokens is None else max_new_tokens for p in batch.prompts]
        rows = self._completions(batch, counts, options)
        trees = self._plan_trees(options.tree, len(batch.prompts))
        if not any(counts):
            return batch, iter(())
        # The last token needs no slot.
        slots = min(max(map(len, batch.prompts)) + max(counts) - 1, self.max_length or sys.maxsize)
        return batch, self._pieces(batch, slots, rows, sampler, trees)

    def _usual_count(self, prompt: list[int]) -> int:
        if self.takes_audio and self._settings.max_length:
            return max(self._settings.max_length - len(prompt), 1)
        return _USUAL_NEW_TOKENS

    def _completions(self, batch: Batch, counts: list[int], options: Options) -> list[Completion]:
        stops, given, text = options.stops(), options.eos_token_ids, self._text
        ends = self._settings.eos_token_ids if given is None else np.ravel(given).tolist()
        eos = {require_integer("an entry of eos_token_ids", token, 0) for token in ends}
        decode = text.decode if (batch.wants_text or stops) and text.tokenizer else None
        stop_tokens, room = text.special_tokens_in(stops), self.max_length or sys.maxsize
        return [
            Completion(
                index,
                len(prompt),
                {"length": counts[index], "cache": room - len(prompt) + 1},
                eos,
                stops,
                decode,
                before=prompt if batch.continues[index] else (),
                cleans_spaces=decode is not None and text.cleans_spaces,
                stop_tokens=stop_tokens,
            )
            for index, prompt in enumerate(batch.prompts)
        ]

    def _plan_trees(self, tree: Any, batch: int) -> Trees | None:
        if self._drafter:
            nodes = usual_nodes(batch, self._settings.weight_bytes, self._states.model.device.gpu is not None)
            return plan_trees(tree, batch, self._drafter.vocabulary, nodes)
        if tree is not None:
            raise ValueError("`tree` needs a draft head: export with --draft, and leave out draft=False")
        return None

    @contextmanager
    def _batch_state(self, batch: int, slots: int, source: int, trees: Trees | None) -> Iterator[BatchState]:
        kind: Callable[..., BatchState] = BatchState
        if self._drafter and trees:
            kind, slots = Speculation(self._drafter, trees.shape), slots + trees.shape.spare_slots
        with self._states.lend(batch, slots, source, kind) as state:
            if trees and isinstance(state, SpeculativeBatchState):
                state.step.use_paths(trees.paths)
            yield state

    def _pieces(
        self, batch: Batch, slots: int, rows: list[Completion], sampler: Sampler, trees: Trees | None
    ) -> Iterator[Piece]:
        self.statistics = statistics = Statistics(sum(batch.source_lengths) or sum(map(len, batch.prompts)))
        with self._batch_state(len(rows), slots, batch.source, trees) as state:
            started = time.perf_counter()
            tokens = [[token] for token in self._prefill(batch, state, sampler)]
            statistics.prefill_seconds = time.perf_counter() - started

            depth = trees.shape.depth if trees else 0
            started, traffic = time.perf_counter(), Traffic(self._settings, state, depth)
            step, controls, live = state.step, state.step.controls, rows
            uniform = controls["uniform"].reshape(len(rows), depth + 1)
            while True:
                controls["input_ids"][:] = controls["positions"][:] = -1
                for row in live:
                    row.add(*tokens[row.prompt])
                    if not row.end:
                        controls["input_ids"][row.prompt] = row.ids[-1]
                        controls["positions"][row.prompt] = row.length - 1
                        if sampler.draws:
                            uniform[row.prompt] = sampler.uniform(row.prompt, len(row.ids), depth + 1)
                if not all(row.end for row in live):
                    step.start()  # the GPU goes on while the host makes text

                for row in live:
                    for piece in row.pieces():
                        statistics.decoded_tokens += statistics.rounds > 0
                        yield self._noted(piece)
                if not (live := [row for row in live if not row.end]):
                    return
                statistics.decode_bytes += traffic.of_step([row.length for row in live])
                tokens = step.finish()
                statistics.rounds += len(live)
                statistics.decode_seconds = time.perf_counter() - started

    def _prefill(self, batch: Batch, state: BatchState, sampler: Sampler) -> list[int]:
        """Gives each prompt's first new token, and leaves the batch state ready for its steps."""
        self._read_source(batch, state)
        state.suppress(self._settings.suppress_tokens + self._settings.begin_suppress_tokens)
        firsts = [sampler.uniform(row, 0, 1)[0] for row in range(len(batch.prompts))] if sampler.draws else 0
        tokens = state.prefill(batch.prompts, self.chunk_tokens, {**sampler.settings, "uniform": firsts})
        state.suppress(self._settings.suppress_tokens)
        for name, value in sampler.settings.items():
            state.step.controls[name][:] = value
        return tokens

    def _noted(self, piece: Piece) -> Piece:
        if piece.end == "cache":
            logging.getLogger("ortops").warning(
                "ortops: prompt %d ends early, as its KV cache of %s tokens is full",
                piece.prompt + 1,
                self.max_length,
            )
        return piece

    def _read_source(self, batch: Batch, state: BatchState) -> None:
        """Puts the encoder's results in place, and completes the decoder's prompts."""
        if self._encoder:
            self._encoder.run(batch.encoder_inputs, batch.source_lengths, state)
        if UNKNOWN_LANGUAGE in batch.prompts[0]:
            languages = set((self._settings.language_ids or {}).values())
            state.suppress([token for token in range(self._settings.vocab_size) if token not in languages])
            found = state.prefill([prompt[:1] for prompt in batch.prompts], self.chunk_tokens, {})
            for prompt, language in zip(batch.prompts, found, strict=True):
                prompt[1] = language
