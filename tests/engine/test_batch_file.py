"""`ortops generate --input`, and the flags for sampling rules, on small random models."""

import json
import os
import wave

import numpy as np
import pytest

from ortops import Generator
from ortops.cli import feeder, main
from ortops.engine.scheduler import Scheduler
from ortops.engine.sharded import ShardedEngine
from ortops.export import export_pretrained
from ortops.runtime.environment import CPU
from tests.support.decoders import build, byte_tokenizer

TOKENIZER = byte_tokenizer()
NO_TOKEN = {"logit_bias": {str(token): -np.inf for token in range(len(TOKENIZER))}}
RULES = {
    "min_p": 0.9,
    "repetition_penalty": 0.2,
    "presence_penalty": -9.0,
    "frequency_penalty": -9.0,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batch")
    model = build("llama", vocab_size=len(TOKENIZER), max_position_embeddings=300, eos_token_id=None)
    export_pretrained(model, folder, tokenizer=TOKENIZER, check=False, verbose=False)
    return folder


@pytest.fixture(scope="module")
def generator(folder):
    return Generator(folder, [CPU])


@pytest.fixture
def run(folder, tmp_path, monkeypatch, capsys):
    """Gives the exit status, the answers on stdout, and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(lines, *flags):
        data = lines if isinstance(lines, bytes) else "".join(json.dumps(x) + "\n" for x in lines).encode()
        (tmp_path / "in.jsonl").write_bytes(data)
        usual = ["--input", "in.jsonl", "--device", "cpu", "--max-new-tokens", "6"]
        status = main(["generate", str(folder), *usual, *map(str, flags)])
        out, err = capsys.readouterr()
        return status, parsed(out), err

    return run


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


def texts(answers):
    return [answer.get("text") for answer in answers]


def test_answers_are_in_order_and_a_line_overrides_the_flags(run, generator, tmp_path):
    chat, sampled = [{"role": "user", "content": "Hi"}], {"temperature": 1.0, "seed": 3, **RULES}
    lines = [
        {"id": "a\u2028\ud800", "prompt": "Why?", "max_new_tokens": 20.0},
        "é",
        {"id": None, "messages": chat, "prompt": None, "top_k": None},
        {"id": [4], "prompt": "x", "max_new_tokens": 0},
        {"prompt": "x", **sampled},
        {"prompt": "x", "logit_bias": {str(TOKENIZER.convert_tokens_to_ids("z")): 99}},
    ]
    (output := tmp_path / "out.jsonl").write_text("old")
    output.chmod(0o600)
    status, printed, err = run(lines, "--raw", "--max-batch", 2, "--output", output)
    assert (status, printed) == (0, [])
    assert "answered 6 lines; read " in err and "generated 44 at" in err
    assert parsed(output.read_text()) == [
        {"id": lines[0]["id"], "text": generator.generate("Why?", 20), "end": "length", "new_tokens": 20},
        {"text": generator.generate("é", 6), "end": "length", "new_tokens": 6},
        {"id": None, "text": generator.generate(chat, 6), "end": "length", "new_tokens": 6},
        {"id": [4], "text": "", "end": "length", "new_tokens": 0},
        {"text": generator.generate("x", 6, **sampled), "end": "length", "new_tokens": 6},
        {"text": "zzzzzz", "end": "length", "new_tokens": 6},
    ]
    assert sorted(os.listdir()) == ["in.jsonl", "out.jsonl"] and output.stat().st_mode & 0o777 == 0o600
    assert run(lines, "--raw")[1] == parsed(output.read_text())


def test_the_system_flag_serves_lines_without_their_own(run, generator):
    user = {"role": "user", "content": "Hi"}
    flag, own = ([{"role": "system", "content": text}, user] for text in ("Be brief.", "No"))
    answers = run(["Hi", {"messages": [user]}, {"messages": own}], "--system", "Be brief.")[1]
    assert texts(answers) == generator.generate([flag, flag, own], 6)


def test_a_file_as_people_save_it(run, generator):
    answers = run('\ufeff"a\u2028b"\r\n\r\n  \r\n\ufeff {"prompt": "c"} \r"d"'.encode(), "--raw")[1]
    assert texts(answers) == generator.generate(["a\u2028b", "c", "d"], 6)


def test_draws_depend_only_on_the_seed_and_the_line(run):
    lines = [{"id": number, "prompt": "Hi"} for number in range(5)]
    answers = run(lines, "--temperature", 2, "--seed", 1)[1]
    assert len(set(texts(answers))) == 5
    assert run(lines[:0:-1], "--temperature", 2, "--seed", 1, "--max-batch", 2)[1] == answers[:0:-1]
    assert run(lines, "--temperature", 2, "--seed", 2)[1] != answers


def test_later_lines_join_a_long_one_and_few_are_in_memory(run, monkeypatch):
    sizes, plan = [], Scheduler.plan

    def watched(scheduler):
        sizes.append(len(scheduler.running) + len(scheduler.waiting))
        return plan(scheduler)

    monkeypatch.setattr(Scheduler, "plan", watched)
    monkeypatch.setattr("ortops.generator.Engine", in_readers_thread())
    monkeypatch.setattr("ortops.engine.sharded._AGENDA_STEPS", 1)
    lines = [{"prompt": "a", "max_new_tokens": 60}, *["b"] * 24]
    assert [answer["new_tokens"] for answer in run(lines, "--raw", "--max-batch", 4)[1]] == [60] + [6] * 24
    assert max(sizes) == 5 and len(sizes) == 60  # the long line's steps serve all others too


def in_readers_thread():
    """The engine of a rank, whose steps depend on no clock."""

    class Alone:
        tp_rank, from_first = 0, staticmethod(lambda value: value)
        agrees_on = staticmethod(lambda _: True)

    return lambda setup: ShardedEngine(setup, Alone())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"Hello", ": it is not JSON (Expecting value: column 1)"),
        (b'"caf\xe9"', ", is not UTF-8"),
        (b'["a", "b"]', ': it is ["a", "b"], expected one JSON string or object'),
        (b"[" * 9999, ": its JSON is nested too deeply"),
        (b'{"prompt": "a", "max_tokens": 3}', ": the key 'max_tokens' is unknown"),
        (b'{"prompt": "a", "prompt": "b"}', ": the key 'prompt' comes twice"),
        (b'{"id": 1}', ': it has neither of "prompt" and "messages"'),
        (b'{"prompt": "a", "messages": []}', ': it has both of "prompt" and "messages"'),
        (b'{"prompt": "a", "id": NaN}', ": id is NaN"),
        (b'{"prompt": [5]}', ": prompt is [5], expected a string"),
        (b'{"messages": [5]}', ": messages is [5], expected a list of objects"),
        (b'""', ": the prompt is empty"),
        (b'{"prompt": "a", "top_p": 2}', ": top_p is 2, expected"),
        (b'{"prompt": "a", "temperature": true}', ": temperature is true, expected a number"),
        (b'{"prompt": "a", "logit_bias": {"a": 1}}', ': logit_bias has {"a": 1}'),
        (b'{"prompt": "a", "logit_bias": {"999": 1}}', ": a token in logit_bias is 999"),
        (b'{"messages": [{"role": "user"}]}', ": the prompt has a message without a role and a content"),
        (b'"' + b"a" * 301 + b'"', ": the prompt is too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_before_any_work(run, tmp_path, line, message):
    (output := tmp_path / "out.jsonl").write_text("old")
    status, _, err = run(b'"a"\n' * 70 + b"\n" + line, "--output", output)
    assert status == 1 and f"ortops: error: in.jsonl, line 72{message}" in err and "generating" not in err
    assert output.read_text() == "old" and sorted(os.listdir()) == ["in.jsonl", "out.jsonl"]


def test_bad_arguments(run, folder, tmp_path, capsys):
    (tmp_path / "link").symlink_to("in.jsonl")
    for flags, message in [
        (["Hi"], "PROMPT and --input exclude each other"),
        (["--output", "link"], "the output link is the file of prompts"),
        (["--output", "."], "the output . is a folder"),
        (["--output", "absent/out"], "absent, which is not a folder"),
        (["--input", "absent"], "absent is not a file"),
        (["--min-p", 2], "error: min_p is 2.0"),
        (["--cache-bytes", 9], "may take 9 bytes"),
    ]:
        status, _, err = run(["a"], *flags)
        assert status == 1 and message in err
    assert "in.jsonl has no prompts" in run(b"\n")[2]
    for flags, message in [([], "there is no prompt"), (["a", "--output", "b"], "--output needs --input")]:
        assert main(["generate", str(folder), *flags]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("is_rank", [False, True])
def test_lines_that_fail_do_not_lose_the_others(run, monkeypatch, is_rank):
    good = [{"id": number, "prompt": "Hi"} for number in range(9)]
    flags = ["--temperature", 1, "--seed", 1, "--max-batch", 4]
    expected = run(good, *flags)[1]
    if is_rank:
        monkeypatch.setattr("ortops.generator.Engine", in_readers_thread())
    status, answers, err = run([x | NO_TOKEN if x["id"] in (2, 3, 8) else x for x in good], *flags)
    assert status == 1 and '3 of 9 lines got an "error" for an answer. in.jsonl, line 3: the logits' in err
    for number in (2, 3, 8):
        expected[number] = {"id": number, "error": answers[2]["error"]}
    assert answers == expected and answers[2]["error"].startswith("the logits are not finite")


@pytest.mark.parametrize(("error", "code"), [(KeyboardInterrupt, 130), (MemoryError, 1)])
def test_a_run_that_stops_keeps_its_answers(run, generator, tmp_path, monkeypatch, error, code):
    read_step = feeder._Call.read_step

    def stopping(call, keep):
        if list(call.unfinished) == [1]:
            raise error
        read_step(call, keep)

    monkeypatch.setattr(feeder._Call, "read_step", stopping)
    lines = ["a", {"prompt": "b", "max_new_tokens": 99}, "c"]
    first, third = ({"text": generator.generate(x, 6), "end": "length", "new_tokens": 6} for x in "ac")
    for name in ("out", "out.partial"):
        (tmp_path / name).write_text("old")
    status, _, err = run(lines, "--raw", "--output", "out")
    assert status == code and "with 2 of 3 answers kept in out.partial2" in err
    assert parsed((tmp_path / "out.partial2").read_text()) == [{"line": 1} | first, {"line": 3} | third]
    assert (tmp_path / "out").read_text() == (tmp_path / "out.partial").read_text() == "old"

    status, answers, err = run(lines, "--raw")
    assert (status, answers) == (code, [first, {"line": 3} | third])
    assert "with 2 of 3 answers written to stdout" in err


def test_the_summary_counts_cached_tokens_and_early_ends(run, folder, capsys, caplog):
    flags = ["--raw", "--max-batch", "1", "--max-length", "142"]
    _, answers, err = run(["a" * 140] * 2, *flags)
    assert [answer["end"] for answer in answers] == ["cache"] * 2
    assert "(128 cached)" in err and "2 ended early" in err and not caplog.text
    assert main(["generate", str(folder), *flags, "--device", "cpu", *["a" * 140] * 2]) == 0
    assert "tokens (128 cached) in" in capsys.readouterr().err


def test_the_flags_for_rules_reach_the_generator_and_are_unset_by_default(folder, monkeypatch):
    given, stream = [], Generator.stream
    monkeypatch.setattr(Generator, "stream", lambda *a, **options: given.append(options) or stream(*a, 1))
    rules = RULES | {"no_repeat_ngram_size": 2, "min_new_tokens": 3}
    for flags in ([], [f"--{name.replace('_', '-')}={value}" for name, value in rules.items()]):
        assert main(["generate", str(folder), "--device", "cpu", *flags, "Hi"]) == 0
    assert [{name: options[name] for name in rules} for options in given] == [dict.fromkeys(rules), rules]


def test_audio_paths_are_relative_to_the_file(tmp_path, capsys):
    pytest.importorskip("av")
    folder, source = tmp_path / "whisper", tmp_path / "in.jsonl"
    model = build("whisper", vocab_size=len(TOKENIZER))
    export_pretrained(model, folder, tokenizer=TOKENIZER, check=False, verbose=False)
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((9000 * np.sin(np.arange(4000) / 5)).astype("<i2").tobytes())
    command = ["generate", str(folder), "--input", str(source), "--device", "cpu", "--max-new-tokens", "5"]
    source.write_text('"a.wav"\n')
    assert main(command) == 0
    assert texts(parsed(capsys.readouterr().out)) == [
        Generator(folder, [CPU]).generate(tmp_path / "a.wav", 5)
    ]
    for line, message in [('"b.wav"', "b.wav"), ('{"messages": [{}]}', 'takes no "messages"')]:
        source.write_text(f'"a.wav"\n{line}')
        assert main(command) == 1
        assert message in capsys.readouterr().err.partition("in.jsonl, line 2: ")[2]
