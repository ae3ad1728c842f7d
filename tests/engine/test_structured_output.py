"""Answers that follow a JSON schema or a grammar. The models are random, so the masks do it all."""

import datetime
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch

from ortops import Generator
from ortops.engine import kv_cache
from ortops.engine.scheduler import Scheduler
from ortops.export import export_pretrained
from ortops.runtime.environment import CPU
from tests.support.decoders import build, byte_tokenizer, eager_logits
from tests.support.harness import PROVIDERS, each_device
from tests.support.heads import Checkpoint
from tests.support.schemas import SCHEMAS, record
from tests.support.text_cases import tokenizer_of

DIGITS = 'start: /[0-9]{20}/ "!"'


def export(folder, tokenizer, extra_ids=0, **options):
    sizes = {"vocab_size": len(tokenizer) + extra_ids, "max_position_embeddings": 1024}
    model = build("llama_wide", **sizes, eos_token_id=2, num_hidden_layers=options.pop("layers", 1))
    draft = Checkpoint(model, "eagle3").save(folder / "head") if options.pop("drafts", False) else None
    export_pretrained(model, folder / "out", tokenizer=tokenizer, draft=draft, check=False, verbose=False)
    return model, folder / "out"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return export(tmp_path_factory.mktemp("structured"), byte_tokenizer(), extra_ids=41)


def opened(folder, device="cpu", **options):
    generator = Generator(folder, [PROVIDERS[device]], **options)
    generator._engine.core.looks_ahead = True  # as on a GPU
    return generator


def check_answers(generator, schema, count=5):
    for answer in generator.generate(["a"] * count, 500, 1.0, json_schema=schema, seed=1):
        jsonschema.validate(json.loads(answer), schema)


@each_device
def test_calls_with_other_schemas_or_none_share_a_batch(exported, device):
    generator = opened(exported[1], device)
    free = generator.generate("abc", 200, eos_token_ids=[])
    with ThreadPoolExecutor(11) as pool:
        beside = pool.submit(generator.generate, "abc", 200, eos_token_ids=[])
        list(pool.map(lambda schema: check_answers(generator, schema), SCHEMAS))
    assert beside.result() == free


def test_a_sentencepiece_tokenizer_that_cleans_spaces(tmp_path):
    tokenizer = tokenizer_of("sentencepiece")
    generator = opened(export(tmp_path, tokenizer)[1])
    generator.text.cleans_spaces = True
    for schema in SCHEMAS:
        check_answers(generator, schema, 2)


@each_device
@pytest.mark.parametrize("kernels", [True, False])
def test_greedy_takes_the_best_token_that_is_allowed(exported, device, kernels):
    (model, folder), tokenizer = exported, byte_tokenizer()
    digits, ids = torch.tensor(tokenizer.convert_tokens_to_ids(list("0123456789"))), [5, 6]
    for _ in range(20):
        ids.append(int(digits[eager_logits(model, ids)[-1, digits].argmax()]))
    expected = [*ids[2:], tokenizer.convert_tokens_to_ids("!"), 2]
    assert opened(folder, device, kernels=kernels).generate([[5, 6]], grammar=DIGITS) == [expected]


@each_device
def test_preemption_changes_no_answer(exported, device, monkeypatch):
    monkeypatch.setattr(kv_cache, "BLOCK_SIZE", 16)
    prompts, options = [f"{n}" * n for n in range(1, 10)], {"json_schema": SCHEMAS[1], "seed": 3}
    roomy = opened(exported[1], device)
    expected = roomy.generate(prompts, 100, 1.0, **options)
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda *given: preempted.append(preempt(*given)))
    tight = opened(exported[1], device, cache_bytes=8 * roomy._engine.core.cache.block_bytes, chunk_tokens=7)
    assert tight.generate(prompts, 100, 1.0, **options) == expected
    assert preempted


@each_device
def test_a_draft_head_rests_while_a_grammar_runs(tmp_path, device):
    _, folder = export(tmp_path, byte_tokenizer(), layers=5, drafts=True)
    generator, plain = opened(folder, device), opened(folder, device, draft=False)
    free = generator.stream("ab", 150, eos_token_ids=[], tree=[[0, 1, 2]])
    first = next(free)
    assert generator.generate("c", grammar=DIGITS) == plain.generate("c", grammar=DIGITS)
    assert first.text + "".join(piece.text for piece in free) == plain.generate("ab", 150, eos_token_ids=[])


@pytest.mark.parametrize("tag", ["</s>", "<s>"])
def test_a_literal_that_spells_a_special_token_is_text(exported, tag):
    generator = opened(exported[1])
    assert generator.generate("a", json_schema={"enum": [f"a{tag}"]}) == f'"a{tag}"'
    assert generator.generate("a", grammar=f'start: "{tag}"') == tag


def test_the_eos_token_never_ends_a_part_of_an_answer(exported):
    with pytest.raises(ValueError, match="grammar cannot be enforced"):
        opened(exported[1]).generate("a", grammar=r"start: /a\x3c\/s>b/")
    with pytest.raises(ValueError, match="forces the text of a special token"):
        opened(exported[1]).generate("a", json_schema={"type": "string", "pattern": "^<[s]>$"})


def test_wide_bounds_are_narrowed_and_dates_are_real(exported):
    generator, options = opened(exported[1]), {"temperature": 3.0, "seed": 0}
    wide = record(const={"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1, "default": 2**60})
    check_answers(generator, wide)
    assert generator.generate("a", 3, json_schema={"type": "number", "minimum": -3.4e38, "maximum": 3.4e38})
    leap_day = {"type": "string", "format": "date", "pattern": "^[12].[0-4].-02-29"}
    for day in generator.generate(["a"] * 100, json_schema=leap_day, **options):
        assert datetime.date.fromisoformat(json.loads(day))


def test_a_schema_cannot_loosen_its_own_checks(exported):
    schema = {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}
    with pytest.raises(ValueError, match=r"json_schema cannot be enforced: .*uniqueItems"):
        opened(exported[1]).stream("a", json_schema=schema)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": "{}"}, "expected a dict"),
        ({"json_schema": {"const": {1, 2}}}, "json_schema is not JSON"),
        ({"json_schema": {"type": "text"}}, "Invalid type: text"),
        ({"json_schema": {"$ref": "#"}}, "no token can follow"),
        ({"json_schema": record(id={"enum": [[2**53 + 1]]})}, "enum has a number beyond"),
        ({"json_schema": {"minimum": 2**63}}, "minimum has a number beyond"),
        ({"json_schema": {"minProperties": 2}}, "free keys may repeat"),
        ({"json_schema": {}, "min_new_tokens": 3}, "min_new_tokens bans the EOS token"),
        ({"json_schema": {"$ref": "file:///schema.json"}}, "does not fetch"),
        ({"json_schema": {"description": "a" * 2**18}}, "the limit is 262144"),
        ({"json_schema": {}, "eos_token_ids": []}, "needs an EOS token"),
        ({"json_schema": {}, "grammar": DIGITS}, "exclude each other"),
        ({"grammar": "start: missing"}, "grammar cannot be enforced: .*missing"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_any_work(exported, options, message):
    with pytest.raises(ValueError, match=message):
        opened(exported[1]).stream("a", **options)


def test_a_grammar_that_fails_midway_is_an_error_and_no_answer(exported):
    with pytest.raises(ValueError, match="grammar cannot be enforced"):
        opened(exported[1]).generate("a", grammar='start: "abc" never\nnever: never')


def test_other_tokenizers_and_a_missing_extra_are_named(exported, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="needs a byte-level or byte-fallback tokenizer"):
        opened(export(tmp_path, tokenizer_of("unigram"))[1]).generate("a", json_schema={})
    monkeypatch.setitem(sys.modules, "llguidance.numpy", None)
    with pytest.raises(RuntimeError, match=re.escape("[serve] extra")):
        opened(exported[1]).generate("a", json_schema={})


def test_special_tokens_stay_in_the_text_on_request(exported):
    generator, grammar = Generator(exported[1], [CPU]), 'start: "a" <[1]> "b" <[0]> "c"'
    assert generator.generate("a", grammar=grammar) == "abc"
    assert generator.generate("a", grammar=grammar, keep_tokens="<s>") == "a<s>bc"
    assert generator.generate("a", grammar=grammar, keep_tokens=["<s>"], stop="b<pad>") == "a<s>"
