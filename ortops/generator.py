"""`ortops.Generator`: text and tokens in and out of the engine."""

import functools
import os
import random
import secrets
import weakref
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np

from ortops import formats
from ortops.arguments import require_integer
from ortops.calls.call import Call
from ortops.calls.requests import RequestMaker, sources_of
from ortops.distributed.mesh import Mesh
from ortops.engine import kv_cache as cache_memory
from ortops.engine.core import Setup
from ortops.engine.device import Device
from ortops.engine.encoder_session import EncoderSession
from ortops.engine.engine import Engine
from ortops.engine.key_smoothing import smooth_keys
from ortops.engine.model import Model
from ortops.engine.request import Source
from ortops.engine.scoring import Scorer
from ortops.engine.sharded import ShardedEngine
from ortops.engine.single_ops import SingleOps
from ortops.engine.speculative.drafter import Drafter
from ortops.engine.statistics import Statistics
from ortops.formats.generation import ENCODER_FILE, damaged, decoder_file, read_settings
from ortops.frontend.completion import Piece
from ortops.frontend.options import Options
from ortops.frontend.prompts import Batch, PromptReader
from ortops.frontend.recordings import Spool
from ortops.frontend.speech import UNKNOWN_LANGUAGE
from ortops.frontend.text import Text
from ortops.runtime.environment import CUDA
from ortops.runtime.session import Provider, choose_providers

_MOST_STEP_TOKENS = 2**20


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
    """Generates from a folder that `export_pretrained` wrote. Calls from any thread join one running batch.

    `providers` is as for `InferenceSession`. On a GPU a step is a CUDA graph, unless `cuda_graph=False`.
    `max_length` limits the tokens in a prompt's KV cache; by default the model's positions do. A step has up
    to `chunk_tokens` tokens, of up to `max_batch` prompts. The KV cache grows on demand, up to `cache_bytes`,
    and prefixes in it are reused, unless `reuse_prefixes=False`. With `kv_cache="fp8"` it has 8 bits a value.
    With `kernels=False` stock ONNX Runtime runs the bodies.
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
        max_batch: int = 256,
        cache_bytes: int | None = None,
        kv_cache: str | None = None,
        reuse_prefixes: bool = True,
        kernels: bool = True,
        draft: bool | None = None,
    ) -> None:
        folder = formats.whole_export(Path(folder))
        self.settings = settings = read_settings(folder)
        self.chunk_tokens = require_integer("chunk_tokens", chunk_tokens, 1)
        self.max_batch = max_batch = require_integer("max_batch", max_batch, 1, 2**16)
        cap = None if cache_bytes is None else require_integer("cache_bytes", cache_bytes, 1)
        if kv_cache not in (None, "fp8"):
            raise ValueError(f"kv_cache is {kv_cache!r}, expected 'fp8', or None for the export's dtype")
        self.max_length = settings.max_length
        if max_length is not None:
            self.max_length = require_integer("max_length", max_length, 1)
            if max_length > (settings.max_length or max_length):
                raise ValueError(
                    f"max_length is {max_length}, and the export has {settings.max_length} positions: "
                    "lower it, or export again with a larger max_length (--max-length) if the model allows"
                )
        if settings.tp > 1 and not kernels:
            raise ValueError(f"{folder} is sharded, and its all-reduces need the kernels")
        self.draft = settings.draft_weight_bytes is not None and (draft is None or bool(draft))
        if draft and not self.draft:
            raise ValueError(f"{folder} has no draft head: export the model with one (--draft)")
        mesh = _mesh_for(folder, settings.tp, providers) if settings.tp > 1 else None

        device = Device(mesh.providers if mesh and providers is None else providers, bool(cuda_graph))
        path = folder / decoder_file(mesh.tp_rank if mesh else 0, settings.tp)
        model = Model(device, path, cuda_graph, kernels, kv_cache == "fp8")
        if model.outputs["logits"].axes[1] != settings.vocab_size:
            raise damaged(folder, f"{path.name} is of another model")
        self.session, self.cuda_graph = model.session, model.cuda_graph
        drafter = Drafter(model, folder, self.max_length) if self.draft else None
        if model.has_fp8_cache:
            smooth_keys(model, drafter.head if drafter else None, settings)
        has_encoder = settings.decoder_start_token_id is not None
        encoder = EncoderSession(device, folder / ENCODER_FILE, kernels) if has_encoder else None
        features = encoder.features if encoder else None
        self.text = text = Text(folder)
        self._reader = PromptReader(folder, settings, text, features, self.max_length)
        self.has_tokenizer, self.has_chat_template = text.has_tokenizer, text.template_path(False).exists()
        self.takes_audio = features is not None

        limit = cap or cache_memory.usual_cache_bytes(device.gpu)
        if mesh:  # the ranks must plan and draw alike
            limit, entropy = mesh.from_first((limit, secrets.randbits(128)))
        setup = Setup(
            settings,
            model,
            drafter,
            encoder,
            SingleOps(device, kernels),
            cache_memory.BLOCK_SIZE,
            cache_bytes=limit,
            fills_cache=cap is not None,
            reuses_prefixes=bool(reuse_prefixes),
            token_budget=min(self.chunk_tokens, _MOST_STEP_TOKENS),
            max_batch=max_batch,
        )
        self._engine = ShardedEngine(setup, mesh) if mesh else Engine(setup)
        weakref.finalize(self, self._engine.stop)
        seeds = random.Random(entropy) if mesh else random.SystemRandom()
        self._requests = RequestMaker(self._engine, text, self.max_length, lambda: seeds.getrandbits(64))
        self._calls: set[Call] = set()  # that are open
        self.statistics = Statistics()  # of the latest call

    def generate(
        self, prompts: Any, max_new_tokens: Any = None, temperature: Any = 0.0, **options: Any
    ) -> Any:
        """What follows each prompt: a text for a text, and ids for ids. The options are those of `stream`.

        A recording of any length gives its transcript, and with `return_timestamps=True` a list of segments.
        """
        if options.get("logprobs") is not None:
            raise ValueError("logprobs come with the pieces of stream() and astream(): use one of those")
        batch, call = self._call("generate", prompts, max_new_tokens, temperature, options)
        answers = call.answers(len(batch.prompts))
        results: list[Any] = [
            segments if options.get("return_timestamps") else "".join(texts) if batch.wants_text else tokens
            for tokens, texts, segments in answers
        ]
        return results[0] if batch.is_lone else results

    def stream(
        self, prompts: Any, max_new_tokens: Any = None, temperature: Any = 0.0, **options: Any
    ) -> Iterator[Piece]:
        """Each new token of each prompt, as it comes. A prompt is a text, a list of messages, or token ids.

        `max_new_tokens` is 64 by default, and for Whisper the whole transcript.
        For a temperature above 0: `top_k`, `top_p`, `min_p` and `seed`. At any: `repetition_penalty`,
        `presence_penalty`, `frequency_penalty`, `no_repeat_ngram_size`, `min_new_tokens` and `logit_bias`.
        With `logprobs=N` a piece has its log-probability, and those of the N likeliest tokens.
        Each of those is one value, or a list with one for each prompt.

        For the whole call: `stop`, a string or several; `bad_words_ids`; `eos_token_ids` in place of the
        model's; `chat=True` to send texts through the chat template, which gets `tools` and the variables in
        `chat_template_kwargs`; a `json_schema` or a Lark `grammar` that the answers follow; `keep_tokens`,
        the special tokens that stay in the text. Encoder-decoders take `decoder_prompts`, and Whisper
        `language`, `task` and `max_audio_seconds`.
        With Whisper's `return_timestamps=True`, a piece has the `segments` that it completes. Its windows
        follow `condition_on_prev_tokens`, `no_speech_threshold`, `logprob_threshold`,
        `compression_ratio_threshold` and `fallback_temperatures`.
        With a draft head, `tree` is a DynamicTree, a StaticTree, paths, or paths for each prompt.

        Closing the stream ends its requests.
        """
        return self._call("stream", prompts, max_new_tokens, temperature, options)[1].pieces()

    def astream(
        self, prompts: Any, max_new_tokens: Any = None, temperature: Any = 0.0, **options: Any
    ) -> AsyncIterator[Piece]:
        """`stream`, for asyncio. Closing it, or cancelling the task that waits for it, ends its requests."""
        return self._call("astream", prompts, max_new_tokens, temperature, options)[1].async_pieces()

    def call(self, prompts: Any, max_new_tokens: Any = None, temperature: Any = 0.0, **options: Any) -> Call:
        """`stream`, for a server: its `start` takes a function for the pieces, which always have text."""
        return self._call("call", prompts, max_new_tokens, temperature, options, with_text=True)[1]

    def run_steps(self) -> bool:
        """A sharded folder's started calls advance only here, on all ranks. It says if more is to run."""
        return self._engine.run_steps()

    @property
    def load(self) -> tuple[int, int, float]:
        return self._engine.load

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
        self._require_own_process()
        batch = self._reader.read(prompts, options)
        if long := [recording.name for recording in batch.recordings if recording.is_long]:
            raise ValueError(f"{long[0]} is longer than the model's window, and logits() reads one: cut it")
        return list(map(self._logits_of, batch.prompts, sources_of(batch)))

    def close(self) -> None:
        """Frees the KV cache and the CUDA graphs, once no request runs. A later call starts afresh."""
        self._engine.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(
        self,
        method: str,
        prompts: Any,
        max_new_tokens: Any,
        temperature: Any,
        given: dict[str, Any],
        with_text: bool = False,
    ) -> tuple[Batch, Call]:
        """Checks everything at once. The work starts when the call's first piece is asked for."""
        self._require_own_process()
        options = Options.of(method, max_new_tokens=max_new_tokens, temperature=temperature, **given)
        batch = self._reader.read(prompts, options)
        batch = batch._replace(wants_text=batch.wants_text or with_text)
        call = Call(self._engine, batch, functools.partial(self._running, batch.spool))
        self._requests.fill(call, batch, options)
        return batch, call

    @contextmanager
    def _running(self, spool: Spool | None, call: Call) -> Iterator[None]:
        self._require_own_process()
        self.statistics = call.statistics
        self._calls.add(call)
        try:
            yield
        finally:
            self._calls.discard(call)
            if spool:
                spool.close()

    def _require_own_process(self) -> None:
        self._engine.require_own_process(lambda: any(call.unfinished for call in self._calls))

    def _logits_of(self, prompt: list[int], source: Source | None) -> Any:
        setup = self._engine.setup
        if UNKNOWN_LANGUAGE in prompt:
            languages = sorted((self.settings.language_ids or {}).values())
            prompt[1] = languages[self._logits_of(prompt[:1], source)[0, languages].argmax()]
        scorer = Scorer(setup.model, [prompt], [source.length] if source else ())
        if setup.encoder and source:
            setup.encoder.run([source], scorer.source_table.tolist(), scorer.caches)
        return np.concatenate(list(scorer.logits(self.chunk_tokens)))
