"""Penalties, biases and log-probabilities through the Generator, against transformers."""

import numpy as np
import pytest
import torch

from ortops import Generator
from ortops.export import export_pretrained
from tests.support.decoders import build, eager_logits, eager_tokens, token_lists
from tests.support.harness import PROVIDERS, each_device


@pytest.fixture(scope="module")
def model():
    return build("llama")


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules")
    export_pretrained(model, folder, check=False, verbose=False)
    return folder


@each_device
@pytest.mark.parametrize("kernels", [True, False])
def test_each_prompt_follows_its_own_rules_as_in_transformers(model, folder, device, kernels):
    generator, prompts = Generator(folder, [PROVIDERS[device]], kernels=kernels), token_lists(30, 4, 9, 70, 5)
    plain = generator.generate(prompts, 30, eos_token_ids=[])
    eos, words = plain[2][1], [plain[0][1:3], plain[4][:1]]
    rules = [
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 1},
        {"min_new_tokens": 12},
        {"repetition_penalty": 0.5, "no_repeat_ngram_size": 3},
        {},
    ]
    options = {name: [rule.get(name) for rule in rules] for rule in rules for name in rule}
    counts = np.array([30, 30, 20, 25, 7])
    found = generator.generate(prompts, counts, eos_token_ids=[eos], bad_words_ids=words, **options)
    assert found == [
        eager_tokens(model, prompt, int(count), eos_token_id=eos, bad_words_ids=words, **rule)
        for prompt, count, rule in zip(prompts, counts, rules, strict=True)
    ]
    assert all(new != old[: len(new)] for new, old in zip(found, plain, strict=True))


@each_device
def test_presence_frequency_bias_and_logprobs(model, folder, device):
    generator, (prompt,) = Generator(folder, [PROVIDERS[device]]), token_lists(9)
    options = {"presence_penalty": 0.7, "frequency_penalty": 0.4, "logit_bias": [{5: 6.0, 7: -np.inf}, None]}
    pieces = list(generator.stream([prompt, [5]], 25, logprobs=[3, None], eos_token_ids=[], **options))
    assert {len(piece) for piece in pieces if piece.prompt} == {4}
    tokens, counts = list(prompt), torch.zeros(model.config.vocab_size)
    for piece in (piece for piece in pieces if piece.prompt == 0):
        logits = eager_logits(model, tokens)[-1]
        top = logits.log_softmax(0).topk(3)
        assert piece.logprob == pytest.approx(logits.log_softmax(0)[piece.token].item(), abs=1e-4)
        assert list(piece.top_logprobs) == top.indices.tolist()
        assert list(piece.top_logprobs.values()) == pytest.approx(top.values.tolist(), abs=1e-4)
        logits[[5, 7]] += torch.tensor([6.0, -torch.inf])
        assert piece.token == (logits - 0.4 * counts - 0.7 * (counts > 0)).argmax()
        counts[piece.token] += 1
        tokens.append(piece.token)
    assert counts[5] > 1
    with pytest.raises(ValueError, match="logprobs come with the pieces of stream"):
        generator.generate([prompt], logprobs=1)


@each_device
def test_min_p_keeps_the_tokens_near_the_best(model, folder, device):
    (prompt,) = token_lists(6)
    chances = (eager_logits(model, prompt)[-1] / 2).softmax(0)
    kept = set((chances >= 0.5 * chances.max()).nonzero()[:, 0].tolist())
    drawn = Generator(folder, [PROVIDERS[device]]).generate([prompt] * 500, 1, 2.0, min_p=0.5, seed=0)
    assert {token for (token,) in drawn} == kept and 1 < len(kept) < 50


@each_device
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_checkpoints_saved_rules_apply_unless_a_call_overrides_them(tmp_path, device, name):
    model, (prompt,) = build(name), token_lists(8)
    plain = eager_tokens(model, prompt, 20, eos_token_id=None)
    saved = {
        "repetition_penalty": 1.2,
        "no_repeat_ngram_size": 2,
        "bad_words_ids": [plain[:1]],
        "min_new_tokens": 9,
    }
    model.generation_config.update(**saved)
    export_pretrained(model, tmp_path, check=False, verbose=False)
    generator = Generator(tmp_path, [PROVIDERS[device]])
    assert generator.generate([prompt], 20) == [eager_tokens(model, prompt, 20)] != [plain]
    neutral = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "bad_words_ids": [], "min_new_tokens": 0}
    assert generator.generate([prompt], 20, eos_token_ids=[], **neutral) == [plain]
