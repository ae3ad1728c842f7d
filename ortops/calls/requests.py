"""Checks a call's options, and makes a request of each prompt."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortops.arguments import require_integer
from ortops.calls.call import Answer, Call, LanguageDetection, Meter
from ortops.calls.transcription import Decoding, Transcription
from ortops.engine.engine import Engine
from ortops.engine.request import Request, Source
from ortops.engine.sampling import Draw, Penalties, Sampling, WordBias, WordBiases
from ortops.engine.speculative.trees import Tree, plan_trees, usual_nodes
from ortops.engine.statistics import Traffic
from ortops.frontend.completion import Completion, End
from ortops.frontend.grammar import GrammarCompiler, Matcher
from ortops.frontend.limits import MOST_TOKENS
from ortops.frontend.options import Options, is_for_each_prompt
from ortops.frontend.prompts import Batch
from ortops.frontend.speech import UNKNOWN_LANGUAGE
from ortops.frontend.text import Text
from ortops.frontend.transcript import Transcript
from ortops.frontend.windows import WindowOptions

_USUAL_NEW_TOKENS = 64


def sources_of(batch: Batch) -> list[Source | None]:
    return [*map(Source.of, batch.encoder_inputs, batch.source_lengths)] or [None] * len(batch.prompts)


class RequestMaker:
    def __init__(
        self, engine: Engine, text: Text, max_length: int | None, new_seed: Callable[[], int]
    ) -> None:
        self._engine, self._text, self._max_length, self._new_seed = engine, text, max_length, new_seed
        self._settings = engine.setup.settings
        self._traffic = Traffic(self._settings, engine.setup.model)
        self._room = min(max_length or sys.maxsize, engine.most_tokens)
        self._grammars = GrammarCompiler(text, self._settings.vocab_size)
        self._only_languages: WordBiases | None = None

    def fill(self, call: Call, batch: Batch, options: Options) -> None:
        """A prompt that asks for no token gets no request."""
        settings, text, count = self._settings, self._text, len(batch.prompts)
        saved = {
            name: getattr(settings, name)
            for name in ("repetition_penalty", "no_repeat_ngram_size", "min_new_tokens")
        }
        if options.json_schema is not None or options.grammar is not None:
            saved["min_new_tokens"] = 0
        numbers = [saved | given for given in options.numbers(count)]
        stops, given = options.stops(), options.eos_token_ids
        ends = settings.eos_token_ids if given is None else np.ravel(given).tolist()
        eos = {require_integer("an entry of eos_token_ids", token, 0) for token in ends}
        decode = text.decode if (batch.wants_text or stops) and text.tokenizer else None
        stop_tokens, trees = text.special_tokens_in(stops), self._trees(options.tree, count)
        kept_tokens = text.special_tokens_in(options.kept_tokens())
        matcher = self._matcher(options, numbers, eos)
        samplings = self._samplings(options, numbers, eos, matcher)
        meter, decoding = Meter(call, self._traffic), self._decoding(options, eos)
        for index, (prompt, source) in enumerate(zip(batch.prompts, sources_of(batch), strict=True)):
            self._require_room(index + 1, prompt, source)
            if not (wanted := self._new_tokens(prompt, numbers[index])):
                continue
            completion = functools.partial(
                Completion,
                index,
                len(prompt),
                eos_token_ids=eos,
                stops=stops,
                before=prompt if batch.continues[index] else (),
                cleans_spaces=decode is not None and text.cleans_spaces and not matcher,
                stop_tokens=stop_tokens,
                kept_tokens=kept_tokens,
            )
            if source and decoding and decoding.options.apply_to(recording := batch.recordings[index]):
                limits: dict[End, int] = {"length": numbers[index].get("max_new_tokens", sys.maxsize)}
                words = functools.partial(
                    text.decode_below, settings.first_timestamp_id or settings.vocab_size
                )
                is_timed = bool(options.return_timestamps)
                transcript = Transcript(completion(limits, decode=words if decode else None), is_timed)
                transcription = Transcription(call, meter, decoding, recording, transcript, samplings[index])
                request = transcription.first_request(prompt, source)
            else:
                limits = {"length": wanted, "cache": self._room - len(prompt) + 1}  # the last needs no slot
                known = text.token_texts if decode else None
                answer = Answer(call, meter, completion(limits, decode=decode, known=known), self._room)
                request = Request(
                    prompt, min(limits.values()), samplings[index], answer, source, trees[index]
                )
            if source and UNKNOWN_LANGUAGE in prompt:
                detection = LanguageDetection(request, index, prompt)
                request = Request(prompt[:1], 1, Sampling(biases=self._language_biases()), detection, source)
            call.requests.append(request)

    def _matcher(self, options: Options, numbers: list[dict[str, Any]], eos: set[int]) -> Matcher | None:
        if options.json_schema is None and options.grammar is None:
            return None
        if (encoder := self._engine.setup.encoder) and encoder.features:
            raise ValueError("json_schema and grammar are not for a speech model: leave them out")
        if any(given["min_new_tokens"] for given in numbers):
            raise ValueError(
                "min_new_tokens bans the EOS token, which must end structured output: leave it out"
            )
        return self._grammars.compile(options.json_schema, options.grammar, eos)

    def _decoding(self, options: Options, eos: set[int]) -> Decoding | None:
        """For a speech model."""
        features = encoder.features if (encoder := self._engine.setup.encoder) else None
        chosen = WindowOptions.of(options, self._settings, features is not None)
        return Decoding(self._settings, chosen, eos, self._room, features[1]) if features else None

    def _require_room(self, number: int, prompt: Sequence[int], source: Source | None) -> None:
        engine = self._engine
        for length, most in (
            (len(prompt), engine.most_tokens),
            (source.length if source else 0, engine.most_source_tokens),
        ):
            if length > most:
                raise ValueError(
                    f"prompt {number} can never fit: it has {length} tokens, and a KV cache of "
                    f"{engine.setup.cache_bytes} bytes holds {most}: shorten it, or raise cache_bytes"
                )

    def _new_tokens(self, prompt: Sequence[int], numbers: dict[str, Any]) -> int:
        encoder, positions = self._engine.setup.encoder, self._settings.max_length
        usual = (
            max(positions - len(prompt), 1)
            if encoder and encoder.features and positions
            else _USUAL_NEW_TOKENS
        )
        count: int = numbers.get("max_new_tokens", usual)
        if not self._max_length and count > MOST_TOKENS:
            raise ValueError(
                f"max_new_tokens is {count}, and the limit is {MOST_TOKENS} for a model without "
                "a last position: lower it, or set max_length"
            )
        return count

    def _samplings(
        self, options: Options, numbers: list[dict[str, Any]], eos: set[int], matcher: Matcher | None
    ) -> list[Sampling]:
        settings, vocabulary = self._settings, self._settings.vocab_size
        words = options.bad_words(vocabulary)
        # As in transformers, a bad word cannot ban an EOS token.
        words = [
            w
            for w in ((settings.bad_words_ids or []) if words is None else words)
            if len(w) > 1 or w[0] not in eos
        ]
        common = [
            WordBias(word, -math.inf) for word in words + [[token] for token in settings.suppress_tokens]
        ]
        common += [WordBias([token], -math.inf, 1) for token in settings.begin_suppress_tokens]
        shared: dict[tuple[int, int], WordBiases | None] = {}
        samplings, call_seed = [], self._new_seed()
        for index, (given, bias) in enumerate(
            zip(numbers, options.logit_biases(len(numbers), vocabulary), strict=True)
        ):
            if (key := (id(bias), given["min_new_tokens"])) not in shared:
                biases = common + [WordBias([token], value) for token, value in (bias or {}).items()]
                biases += [
                    WordBias([token], -math.inf, key[1])
                    for token in sorted(eos)
                    if key[1] and token < vocabulary
                ]
                shared[key] = WordBiases(biases) if biases else None
            # A prompt with a seed of its own draws as it does alone.
            is_own = "seed" in given and is_for_each_prompt(options.seed)
            seed = given.get("seed", call_seed), 0 if is_own else index
            draw, penalties = (
                kind(**{n: given[n] for n in kind._fields if n in given}) for kind in (Draw, Penalties)
            )
            top = min(given["logprobs"], vocabulary) if "logprobs" in given else None
            grammar = matcher.copy() if matcher else None
            samplings.append(Sampling(draw, seed, penalties, shared[key], top, grammar=grammar))  # type: ignore[arg-type]
        return samplings

    def _language_biases(self) -> WordBiases:
        if self._only_languages is None:
            others = set(range(self._settings.vocab_size)) - set((self._settings.language_ids or {}).values())
            self._only_languages = WordBiases(WordBias([token], -math.inf) for token in sorted(others))
        return self._only_languages

    def _trees(self, tree: Any, count: int) -> Sequence[Tree | None]:
        setup = self._engine.setup
        if tree is None:
            return [None] * count
        if not setup.drafter:
            raise ValueError("`tree` needs a draft head: export with --draft, and leave out draft=False")
        nodes = usual_nodes(count, setup.settings.weight_bytes, setup.model.device.gpu is not None)
        return plan_trees(tree, count, setup.drafter.vocabulary, nodes)
