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
from ortops.environment import CUDA
from ortops.generation.completion import Completion, End, Piece
from ortops.generation.decoder import Decoder, Model, Workspace
from ortops.generation.device import Device
from ortops.generation.drafter import Drafter
from ortops.generation.encoder import Encoder
from ortops.generation.folder import ENCODER_FILE, damaged, decoder_file, read_settings
from ortops.generation.prompts import Batch, PromptReader
from ortops.generation.sampling import Sampler, require_integer
from ortops.generation.speculation import Speculation, SpeculativeWorkspace
from ortops.generation.speech import UNKNOWN_LANGUAGE
from ortops.generation.statistics import Statistics, Traffic
from ortops.generation.text import Text
from ortops.generation.trees import Trees, plan_trees, usual_nodes
from ortops.mesh import Mesh
from ortops.session import Provider, choose_providers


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
    `max_length` limits the tokens in a prompt's cache; by default the model's positions do. Prompts are read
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
        self._decoder, self.session, self.cuda_graph = Decoder(model), model.session, model.cuda_graph
        self._drafter = Drafter(model, folder, self.max_length) if self.draft else None
        has_encoder = settings.decoder_start_token_id is not None
        self._encoder = Encoder(device, folder / ENCODER_FILE, kernels) if has_encoder else None
        features = self._encoder.features if self._encoder else None
        self._text = Text(folder)
        self._reader = PromptReader(folder, settings, self._text, features)
        self.has_tokenizer, self.has_chat_template = self._text.has_tokenizer, self._text.has_template
        self.statistics = Statistics()  # of the latest call

    def generate(
        self, prompts: Any, max_new_tokens: int = 64, temperature: float = 0.0, **options: Any
    ) -> Any:
        """What follows each prompt: a text for a text, and ids for ids. The options are those of `stream`."""
        batch, pieces = self._start(prompts, max_new_tokens, temperature, **options)
        found: list[list[Piece]] = [[] for _ in batch.prompts]
        for piece in pieces:
            found[piece.prompt].append(piece)
        results = [
            "".join(piece.text for piece in row) if batch.wants_text else [piece.token for piece in row]
            for row in found
        ]
        return results[0] if isinstance(prompts, str | Path) else results

    def stream(
        self, prompts: Any, max_new_tokens: int = 64, temperature: float = 0.0, **options: Any
    ) -> Iterator[Piece]:
        """Each new token of each prompt, as it comes. A prompt is a text, a list of messages, or token ids.

        Options: `top_k`, `top_p` and `seed` for a temperature above 0; `stop`, a string or several;
        `eos_token_ids` in place of the model's; `chat=True` to send texts through the chat template.
        Encoder-decoders take `decoder_prompts`, and Whisper `language` and `task`.
        With a draft head, `tree` is a DynamicTree, a StaticTree, paths, or paths for each prompt.
        """
        return self._start(prompts, max_new_tokens, temperature, **options)[1]

    def logits(self, prompts: Any, *, chat: bool = False, decoder_prompts: Any = None) -> list[Any]:
        """For each prompt, fp32 [tokens, vocabulary]: the logits after each token that the decoder reads."""
        batch = self._reader.read(prompts, chat, decoder_prompts)
        self._check_lengths(batch)
        if not batch.prompts:
            return []
        with self._decoder.workspace(len(batch.prompts), max(map(len, batch.prompts)), batch.source) as space:
            self._read_source(batch, space)
            return space.of_every_token("logits", batch.prompts, self.chunk_tokens)

    def close(self) -> None:
        """Frees the cache and the CUDA graphs that are kept for the next call."""
        self._decoder.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(
        self,
        prompts: Any,
        max_new_tokens: int,
        temperature: float,
        *,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        eos_token_ids: Sequence[int] | None = None,
        chat: bool = False,
        decoder_prompts: Any = None,
        language: str | None = None,
        task: str | None = None,
        tree: Any = None,
    ) -> tuple[Batch, Iterator[Piece]]:
        """Checks everything at once, and leaves the work to the iterator."""
        require_integer("max_new_tokens", max_new_tokens, 0)
        batch = self._reader.read(prompts, chat, decoder_prompts, language, task)
        self._check_lengths(batch)
        if seed is None:
            seed = self._mesh.from_first(secrets.randbits(64)) if self._mesh else secrets.randbits(64)
        sampler = Sampler(len(batch.prompts), temperature, top_k, top_p, seed)
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(text, str) and text for text in stops):
            raise ValueError(f"stop is {stop!r}, expected strings that are not empty")
        ends = self._settings.eos_token_ids if eos_token_ids is None else np.ravel(eos_token_ids).tolist()
        eos = {require_integer("an entry of eos_token_ids", token, 0) for token in ends}
        decode = self._text.decode if (batch.wants_text or stops) and self._text.tokenizer else None
        trees = self._plan_trees(tree, len(batch.prompts))

        room = self.max_length or sys.maxsize
        rows = []
        for index, prompt in enumerate(batch.prompts):
            limits: dict[End, int] = {"length": max_new_tokens, "cache": room - len(prompt) + 1}
            rows.append(Completion(index, len(prompt), limits, eos, stops, decode))
        if not rows or not max_new_tokens:
            return batch, iter(())
        slots = min(max(map(len, batch.prompts)) + max_new_tokens - 1, room)  # the last token needs none
        return batch, self._pieces(batch, slots, rows, sampler, trees)

    def _plan_trees(self, tree: Any, batch: int) -> Trees | None:
        if self._drafter:
            nodes = usual_nodes(
                batch, self._settings.weight_bytes, self._decoder.model.device.gpu is not None
            )
            return plan_trees(tree, batch, self._drafter.vocabulary, nodes)
        if tree is not None:
            raise ValueError("tree came for a generator without a draft head")
        return None

    def _check_lengths(self, batch: Batch) -> None:
        for number, prompt in enumerate(batch.prompts, 1):
            if len(prompt) > (self.max_length or len(prompt)):
                raise ValueError(
                    f"prompt {number} is too long: it has {len(prompt)} tokens, and the cache holds "
                    f"{self.max_length} (max_length)"
                )

    @contextmanager
    def _workspace(self, batch: int, slots: int, source: int, trees: Trees | None) -> Iterator[Workspace]:
        kind: Callable[..., Workspace] = Workspace
        if self._drafter and trees:
            kind, slots = Speculation(self._drafter, trees.shape), slots + trees.shape.spare_slots
        with self._decoder.workspace(batch, slots, source, kind) as space:
            if trees and isinstance(space, SpeculativeWorkspace):
                space.step.use_paths(trees.paths)
            yield space

    def _pieces(
        self, batch: Batch, slots: int, rows: list[Completion], sampler: Sampler, trees: Trees | None
    ) -> Iterator[Piece]:
        self.statistics = statistics = Statistics(sum(batch.source_lengths) or sum(map(len, batch.prompts)))
        with self._workspace(len(rows), slots, batch.source, trees) as space:
            started = time.perf_counter()
            tokens = [[token] for token in self._prefill(batch, space, sampler)]
            statistics.prefill_seconds = time.perf_counter() - started

            depth = trees.shape.depth if trees else 0
            started, traffic = time.perf_counter(), Traffic(self._settings, space, depth)
            step, controls, live = space.step, space.step.controls, rows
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

    def _prefill(self, batch: Batch, space: Workspace, sampler: Sampler) -> list[int]:
        """Gives each prompt's first new token, and leaves the workspace ready for its steps."""
        self._read_source(batch, space)
        space.suppress(self._settings.suppress_tokens + self._settings.begin_suppress_tokens)
        firsts = [sampler.uniform(row, 0, 1)[0] for row in range(len(batch.prompts))] if sampler.draws else 0
        tokens = space.prefill(batch.prompts, self.chunk_tokens, {**sampler.settings, "uniform": firsts})
        space.suppress(self._settings.suppress_tokens)
        for name, value in sampler.settings.items():
            space.step.controls[name][:] = value
        return tokens

    def _noted(self, piece: Piece) -> Piece:
        if piece.end == "cache":
            logging.getLogger("ortops").warning(
                "ortops: prompt %d ends early, as its cache of %s tokens is full",
                piece.prompt + 1,
                self.max_length,
            )
        return piece

    def _read_source(self, batch: Batch, space: Workspace) -> None:
        """Puts the encoder's results in place, and completes the decoder's prompts."""
        if self._encoder:
            self._encoder.run(batch, space)
        if UNKNOWN_LANGUAGE in batch.prompts[0]:
            languages = set((self._settings.language_ids or {}).values())
            space.suppress([token for token in range(self._settings.vocab_size) if token not in languages])
            found = space.prefill([prompt[:1] for prompt in batch.prompts], self.chunk_tokens, {})
            for prompt, language in zip(batch.prompts, found, strict=True):
                prompt[1] = language
