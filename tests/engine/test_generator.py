"""`ortops.Generator` and `ortops generate`, on one small random model."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from ortops import Generator
from ortops.cli import main
from ortops.export import export_pretrained
from ortops.frontend.completion import Completion
from ortops.runtime.environment import CPU
from tests.support.decoders import build, byte_tokenizer, eager_logits, eager_tokens, token_lists
from tests.support.harness import PROVIDERS, each_device, kernels_of
from tests.support.text_cases import tokenizer_of

TOKENIZER = byte_tokenizer()
TEXTS = ["Why is the sky blue?", "é"]


@pytest.fixture(scope="module")
def model():
    return build("llama", vocab_size=len(TOKENIZER), max_position_embeddings=600)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("generator")
    export_pretrained(model, folder, tokenizer=TOKENIZER, verbose=False)
    return folder


def eager_text(model, ids, count):
    return TOKENIZER.decode(eager_tokens(model, ids, count), skip_special_tokens=True)


def chat_ids(*messages):
    return TOKENIZER.apply_chat_template(list(messages), add_generation_prompt=True).input_ids


@each_device
def test_calls_of_any_shape_in_turn_and_prompts_in_chunks(model, folder, device):
    generator = Generator(folder, [PROVIDERS[device]], chunk_tokens=140)
    for lengths in ((5,), (300, 1), (71, 140), (2, 3), (400,), (1,) * 150):
        prompts = token_lists(*lengths)
        assert generator.generate(prompts, 6)[:2] == [eager_tokens(model, ids, 6) for ids in prompts[:2]]
    assert generator.generate(torch.tensor(prompts), 1) == generator.generate(prompts, 1)
    assert (generator.generate([]), generator.generate([[5]], 0)) == ([], [[]])


@each_device
def test_texts_chats_and_streams(model, folder, device):
    generator = Generator(folder, [PROVIDERS[device]])
    expected = [eager_text(model, ids, 40) for ids in TOKENIZER(TEXTS).input_ids]
    assert generator.generate(TEXTS, 40) == expected
    assert generator.generate(TEXTS[0], 40) == expected[0]
    pieces = list(generator.stream(TEXTS, 40))
    assert [piece.prompt for piece in pieces[:4]] == [0, 1, 0, 1]
    assert ["".join(piece.text for piece in pieces if piece.prompt == row) for row in (0, 1)] == expected
    assert generator.statistics.decoded_tokens == len(pieces) - 2
    assert generator.statistics.bytes_per_second > generator.statistics.tokens_per_second > 0

    message = {"role": "user", "content": TEXTS[0]}
    answer = [eager_text(model, chat_ids(message), 9)]
    assert generator.generate([[message]], 9) == generator.generate(TEXTS[:1], 9, chat=True) == answer
    assert generator.generate([message], 9) == answer[0]


@each_device
def test_each_row_ends_on_its_own(model, folder, device, caplog):
    generator, prompts = Generator(folder, [PROVIDERS[device]], max_length=30), token_lists(4, 9, 25, 30)
    eos = eager_tokens(model, prompts[0], 3)[-1]
    counts = [12, 12, 6, 1]
    expected = [eager_tokens(model, *row, eos_token_id=eos) for row in zip(prompts, counts, strict=True)]
    assert generator.generate(prompts, 12, eos_token_ids=[eos]) == expected
    ends = {piece.prompt: piece.end for piece in generator.stream(prompts, 12, eos_token_ids=[eos])}
    assert ends == {0: "eos", 1: "length", 2: "cache", 3: "cache"}
    assert "prompt 3 ends early, as its KV cache of 30 tokens is full" in caplog.text

    generator = Generator(folder, [PROVIDERS[device]])
    whole = generator.generate(TEXTS, 40)
    stop = whole[0][10:13]
    assert generator.generate(TEXTS, 40, stop=["never", stop]) == [text.partition(stop)[0] for text in whole]


def test_a_result_continues_its_prompt_and_stops_at_a_special_token(tmp_path):
    tokenizer = tokenizer_of("sentencepiece")
    model, prompt = build("llama", vocab_size=len(tokenizer)), tokenizer("we saw").input_ids
    first, second = eager_tokens(model, prompt, 2)
    for token, piece in ((first, "▁a"), (second, "<|done|>")):  # the model is to say these
        rows = [token, tokenizer.convert_tokens_to_ids(piece)]
        for weight in (model.lm_head.weight, model.get_input_embeddings().weight):
            weight[rows] = weight[rows[::-1]]
    export_pretrained(model, tmp_path, tokenizer=tokenizer, check=False, verbose=False)
    generator = Generator(tmp_path, [CPU])
    pieces = generator.stream("we saw", stop="<|done|>")
    assert [(piece.text, piece.end) for piece in pieces] == [(" a", None), ("", "stop")]
    assert generator.generate([prompt], stop="<|done|>") == [eager_tokens(model, prompt, 2)]

    chat, tools = [{"role": "user", "content": "Hi"}], [{"name": "f"}]
    ids = tokenizer.apply_chat_template(chat, tools, add_generation_prompt=True, think=False).input_ids
    options = {"tools": tools, "chat_template_kwargs": {"think": False}}
    assert [piece.token for piece in generator.stream(chat, 5, **options)] == eager_tokens(model, ids, 5)
    assert len(generator.logits(chat, **options)[0]) == len(ids)


def test_a_model_without_a_last_position_has_stated_limits(folder, tmp_path):
    export_pretrained(build("bloom"), tmp_path, check=False, verbose=False)
    bloom, t5 = Generator(tmp_path, [CPU]), Generator(Path(__file__).parents[1] / "data/format1/t5", [CPU])
    for generator, most in ((bloom, 65536), (t5, 16384)):
        generator.stream([[5] * most], 65536)
        with pytest.raises(ValueError, match="max_new_tokens is 65537, and the limit is 65536"):
            generator.stream([[5]], 65537)
        with pytest.raises(ValueError, match=f"it has {most + 1} tokens, and the .*limit is {most}"):
            generator.logits([[5] * (most + 1)])
    Generator(tmp_path, [CPU], max_length=70000).stream([[5] * 70000], 70000)
    for generator in (Generator(tmp_path, [CPU], max_length=600), Generator(folder, [CPU])):
        pieces = generator.stream([[5] * 599], 10**9, eos_token_ids=[])
        assert [piece.end for piece in pieces] == [None, "cache"]


def test_an_unknown_option_is_named(folder):
    generator = Generator(folder, [CPU])
    for method in ("generate", "stream"):
        with pytest.raises(TypeError, match=rf"^{method}\(\) has no option 'topk'; its options are .*top_k"):
            getattr(generator, method)("a", topk=5)


def test_pieces_hold_back_parts_of_characters_and_of_stop_strings():
    def pieces(text, stops):
        ids = TOKENIZER(text).input_ids
        completion = Completion(0, 1, {"length": len(ids)}, (), stops, TOKENIZER.decode)
        found = []
        while not completion.end:
            completion.add(ids[len(found)])
            found += [piece.text for piece in completion.pieces()]
        return found, completion.end

    assert pieces("a€b", []) == (["a", "", "", "€", "b"], "length")
    assert pieces("aab aabc!", ["abc"]) == (["", "a", "", "ab ", "", "a", "", ""], "stop")
    assert pieces("xab", ["abc"]) == (["x", "", "ab"], "length")


@each_device
def test_sampling_is_seeded_and_follows_the_models_distribution(model, folder, device):
    generator, prompts = Generator(folder, [PROVIDERS[device]]), token_lists(6, 11)
    options = {"temperature": 0.9, "top_k": 50, "top_p": 0.95}
    drawn = generator.generate(prompts, 20, seed=3, **options)
    assert Generator(folder, [PROVIDERS[device]], False).generate(prompts, 20, seed=3, **options) == drawn
    assert (
        Generator(folder, [PROVIDERS[device]], kernels=False).generate(prompts, 20, seed=3, **options)
        == drawn
    )
    assert generator.generate(prompts[:1], 20, seed=3, **options) == drawn[:1]
    assert generator.generate(prompts, 20, seed=4, **options) != drawn
    assert generator.generate(prompts, 20, **options) != generator.generate(prompts, 20, **options)
    assert generator.generate(prompts, 20, 2.0, top_k=1) == generator.generate(prompts, 20)

    # Two tokens, each among the two best: the second comes from a decode step.
    count, pairs = 2000, {}
    first = eager_logits(model, prompts[0])[-1].topk(2)
    for token, chance in zip(first.indices.tolist(), (first.values / 2).softmax(0), strict=True):
        second = eager_logits(model, [*prompts[0], token])[-1].topk(2)
        for after, share in zip(second.indices.tolist(), (second.values / 2).softmax(0), strict=True):
            pairs[token, after] = float(count * chance * share)
    found = list(
        map(tuple, generator.generate(prompts[:1] * count, 2, 2.0, top_k=2, seed=0, eos_token_ids=[]))
    )
    assert set(found) == set(pairs)
    assert sum((found.count(pair) - mean) ** 2 / mean for pair, mean in pairs.items()) < 16.3  # p = 0.001


@each_device
def test_streams_may_interleave_or_be_dropped_and_threads_may_share(folder, device):
    generator, prompts = Generator(folder, [PROVIDERS[device]]), token_lists(4, 30, 80, 9)
    expected = [generator.generate([prompt], 12, eos_token_ids=[])[0] for prompt in prompts]
    next(generator.stream(prompts[:1]))
    streams = [generator.stream([prompt], 12, eos_token_ids=[]) for prompt in prompts]
    steps = [[piece.token for piece in step] for step in zip(*streams, strict=True)]
    assert list(map(list, zip(*steps, strict=True))) == expected
    with ThreadPoolExecutor(4) as threads:
        found = threads.map(lambda prompt: generator.generate([prompt], 12, eos_token_ids=[])[0], prompts * 3)
    assert list(found) == expected * 3


@pytest.mark.gpu
def test_a_step_is_one_replay_between_small_copies_from_its_second_use_on(model, folder, monkeypatch):
    generator, found = Generator(folder, chunk_tokens=64), []
    generator.generate(token_lists(128), 3, 1.0, eos_token_ids=[])
    monkeypatch.setattr(generator.session, "run_with_iobinding", None)
    (prompt,) = token_lists(192)
    events = kernels_of(lambda: found.extend(generator.generate([prompt], 6, eos_token_ids=[])))
    assert found == [eager_tokens(model, prompt, 6, eos_token_id=None)]
    assert sum("DtoH" in name for name in events) == 3 + 5
    assert sum("HtoD" in name for name in events) == 2 * 3 + 5  # a decode step finds its ids on the device
    assert not any("DtoD" in name for name in events)  # the KV caches stay in place


def test_generation_needs_no_torch(model, folder, tmp_path):
    script = "import sys; sys.modules.update(torch=None, transformers=None); import ortops; "
    script += f"print(ascii(ortops.Generator({str(folder)!r}, [{CPU!r}]).generate('Hi', 9, chat=True)))"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == ascii(eager_text(model, chat_ids({"role": "user", "content": "Hi"}), 9)), (
        done.stderr
    )


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        (["a", ""], {}, ValueError, "prompt 2 is empty"),
        ("caf\udce9", {}, ValueError, "prompt 1 has bytes that are not UTF-8"),
        ([[]], {}, ValueError, "prompt 1 is empty"),
        ("", {"chat": True}, ValueError, "prompt 1 is empty"),
        (["a" * 601], {}, ValueError, "prompt 1 is too long: it has 601 tokens, and the KV cache holds 600"),
        ([[5, 259]], {}, ValueError, "prompt 1 has the token 259, expected 0 to 258"),
        ([[-1]], {}, ValueError, "has the token -1"),
        ([5, 6], {}, TypeError, "prompt 1 is 5, expected a text, a list of messages or a list of token ids"),
        ([[0.5]], {}, TypeError, "expected a text"),
        (None, {}, TypeError, "prompts is a NoneType"),
        (["a", [5]], {}, TypeError, "both texts and token ids"),
        ([[5]], {"chat": True}, TypeError, "chat=True needs one"),
        ([[{"role": "user"}]], {}, ValueError, "without a role and a content"),
        ("a", {"max_new_tokens": -1}, ValueError, "max_new_tokens is -1"),
        ("a", {"temperature": -1}, ValueError, "temperature is -1"),
        ("a", {"top_k": 0.5}, ValueError, "top_k is 0.5"),
        ("a", {"top_p": 0}, ValueError, "top_p is 0"),
        (["a", "b"], {"chat": [True, False]}, ValueError, "chat has several values"),
        ("a", {"min_p": 2}, ValueError, "min_p is 2"),
        ("a", {"repetition_penalty": 0}, ValueError, "repetition_penalty is 0"),
        ("a", {"presence_penalty": float("nan")}, ValueError, "presence_penalty is nan"),
        ("a", {"logprobs": 33}, ValueError, "logprobs is 33, expected at most 32"),
        ("a", {"logit_bias": {259: 1}}, ValueError, "a token in logit_bias is 259"),
        ("a", {"logit_bias": {5: float("inf")}}, ValueError, "logit_bias for the token 5 is inf"),
        ("a", {"bad_words_ids": [5]}, ValueError, "expected lists of token ids"),
        (["a", "b"], {"top_k": [1]}, ValueError, "top_k has 1 values, expected one, or one for each of 2"),
        (["a", "b"], {"temperature": [1, -1]}, ValueError, "temperature of prompt 2 is -1"),
        ("a", {"seed": -1}, ValueError, "seed is -1"),
        ("a", {"stop": [""]}, ValueError, "stop is"),
        ("a", {"stop": 5}, ValueError, "stop is 5"),
        ("a", {"language": "en"}, ValueError, "language is 'en'"),
        ("a", {"decoder_prompts": [[1]]}, ValueError, "needs an encoder-decoder model"),
    ],
)
def test_wrong_calls_fail_before_any_work(folder, prompts, options, error, message):
    with pytest.raises(error, match=message):
        Generator(folder, [CPU]).stream(prompts, **options)


@each_device
def test_logits_that_overflow_are_an_error(tmp_path, device):
    model = build("llama")
    model.lm_head.weight *= 1e5
    export_pretrained(model, tmp_path, "fp16", check=False)
    with pytest.raises(FloatingPointError, match="the logits of prompt 1 are not finite"):
        Generator(tmp_path, [PROVIDERS[device]]).generate([[5]])


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def edit(**changes):
    def apply(path):
        manifest = json.loads(path.read_text())
        path.write_text(json.dumps(manifest | {"generation": manifest["generation"] | changes}))

    return apply


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("ortops.json", None, "has no ortops.json"),
        ("ortops.json", halve, "ortops.json is damaged"),
        ("ortops.json", edit(eos_token_ids="2"), r"ortops.json is damaged \(eos_token_ids is '2'\)"),
        ("ortops.json", edit(vocab_size=5), "model.onnx is of another model"),
        ("ortops.json", lambda path: path.write_text('{"format_version": 9}'), "has format version 9"),
        (
            "ortops.json",
            lambda path: path.write_text('{"format_version": 1}'),
            "which cannot generate; export a decoder",
        ),
        ("model.onnx", None, "lacks model.onnx"),
        ("model.onnx", halve, "model.onnx is not an ONNX file, or is cut short"),
        ("model.onnx.data", None, "lacks model.onnx.data"),
        ("model.onnx.data", halve, "model.onnx.data is damaged"),
        ("tokenizer.json", None, "lacks tokenizer.json"),
        ("tokenizer.json", halve, "tokenizer.json is damaged"),
        ("tokenizer_config.json", halve, "tokenizer_config.json is damaged"),
        ("chat_template.jinja", halve, "chat_template.jinja is damaged"),
    ],
)
def test_a_damaged_folder_is_one_line_of_error(folder, tmp_path, capfd, file, damage, message):
    copy = shutil.copytree(folder, tmp_path / "copy")
    damage(copy / file) if damage else (copy / file).unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        Generator(copy, [CPU]).generate("Hi", chat=True)
    assert main(["generate", str(copy), "Hi", "--device", "cpu"]) == 1
    assert len(capfd.readouterr().err.splitlines()) == 1


@each_device
def test_the_command(model, folder, capsys, device):
    def printed(*arguments):
        assert main(["generate", str(folder), *arguments, "--device", device, "--max-new-tokens", "9"]) == 0
        out, err = capsys.readouterr()
        assert "tokens/s" in err and "GB/s" in err
        return out

    user, system = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief."}
    assert printed("Hi") == printed("Hi", "--stock") == eager_text(model, chat_ids(user), 9) + "\n"
    assert printed("Hi", "--system", "Be brief.") == eager_text(model, chat_ids(system, user), 9) + "\n"
    expected = "".join(eager_text(model, ids, 9) + "\n" for ids in TOKENIZER(TEXTS).input_ids)
    assert printed(*TEXTS, "--raw", "--no-cuda-graph") == expected
    for arguments, message in [
        (["generate", str(folder), ""], "prompt 1 is empty"),
        (["generate", str(folder), "Hello", "--max-length", "4"], "prompt 1 is too long"),
        (["generate", str(folder), "Hi", "--max-length", "601"], "the export has 600 positions"),
        (["generate", str(folder / "absent"), "Hi"], "absent is not a folder"),
        (["run", str(folder), "--text", "Hi"], "use `ortops generate`"),
    ]:
        assert main([*arguments, "--device", device]) == 1
        assert message in capsys.readouterr().err
