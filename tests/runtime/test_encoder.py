"""`ortops.Encoder` and `ortops embed`."""

import itertools
import json
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import transformers as hf

from ortops import Encoder
from ortops.cli import embed, main
from ortops.export import export_pretrained
from ortops.frontend import passages
from ortops.runtime import batch_runner
from ortops.runtime.batching import Batcher, Row
from ortops.runtime.environment import CPU, CUDA
from ortops.runtime.prefetch import prefetched
from tests.support.harness import PROVIDERS, each_device
from tests.support.hub import MINILM, pretrained
from tests.support.sentence_models import (
    MEAN,
    NORMALIZE,
    checkpoint,
    eager_embeddings,
    eager_logits,
    letter_tokenizer,
    tiny_bert,
)

LIMIT = 70
SETTINGS = {"max_seq_length": LIMIT, "do_lower_case": True}
PROMPTS = {"prompts": {"query": "q: ", "passage": "p: "}}
FORMAT_1 = Path(__file__).parents[1] / "data" / "format1"


def texts_of(count):
    draw = random.Random(count)
    return ["".join(draw.choices("abcdefgh  ", k=int(120 * draw.random() ** 2))) for _ in range(count)]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """Its model and its export."""
    root, model = tmp_path_factory.mktemp("embedder"), tiny_bert()
    source = checkpoint(root / "source", model, MEAN, NORMALIZE, own=SETTINGS, whole=PROMPTS)
    export_pretrained(source, root / "out", check=False, verbose=False)
    return model, root / "out"


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    model = tiny_bert(hf.BertForSequenceClassification, num_labels=3, max_position_embeddings=LIMIT)
    export_pretrained(model, folder, tokenizer=letter_tokenizer(), check=False, verbose=False)
    return model, folder


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(passages, "_FIRST_CHUNK_CHARACTERS", 500)
    monkeypatch.setattr(passages, "_CHUNK_CHARACTERS", 2000)


def edited(folder, tmp_path, **settings):
    copy = shutil.copytree(folder, tmp_path / "edited", dirs_exist_ok=True)
    manifest = json.loads((copy / "ortops.json").read_text())
    manifest["encoder"] |= settings
    (copy / "ortops.json").write_text(json.dumps(manifest))
    return copy


def assert_close(actual, expected, tolerance=1e-5):
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@each_device
@pytest.mark.usefixtures("small_chunks")
def test_threads_get_their_embeddings_in_order(embedder, device):
    model, folder = embedder
    encoder, texts = Encoder(folder, [PROVIDERS[device]], batch_tokens=1024), texts_of(200)
    expected = eager_embeddings(model, letter_tokenizer(), texts, LIMIT)
    parts = [slice(None), slice(1), slice(3, 10), slice(None, None, -3), slice(0)] * 2
    with ThreadPoolExecutor(4) as pool:
        for part, result in zip(parts, pool.map(lambda part: encoder.embed(texts[part]), parts), strict=True):
            assert_close(result, expected[part])
    assert_close(encoder.embed(texts[5]), expected[5])
    assert_close(encoder.embed(iter(np.array(texts[:4]))), expected[:4])
    assert 3 <= encoder.session.graph_count <= 15 if device == "cuda" else not encoder.session.graph_count


@each_device
def test_scores_of_pairs_and_of_texts(classifier, device):
    model, folder = classifier
    encoder, texts = Encoder(folder, [PROVIDERS[device]]), [*texts_of(4), "", "long " * 99]
    pairs = list(itertools.product(texts, texts))
    expected = eager_logits(model, letter_tokenizer(), pairs, LIMIT)
    assert_close(encoder.score(pairs), expected)
    assert_close(encoder.score([list(pair) for pair in pairs[:2]]), expected[:2])
    assert_close(encoder.score(pairs[1]), expected[1])
    assert_close(encoder.score(texts), eager_logits(model, letter_tokenizer(), texts, LIMIT))
    assert_close(encoder.score([("b", "c")], prompt="a "), encoder.score([("a b", "c")]))
    assert encoder.score([]).shape == (0, 3) and bool(encoder.session.graph_count) == (device == "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [hf.BertModel, hf.MPNetModel], ids=lambda kind: kind.__name__)
def test_fp16_on_a_gpu(tmp_path, kind):
    model, texts = tiny_bert(kind, pad_token_id=0), texts_of(900)
    export_pretrained(
        checkpoint(tmp_path / "in", model, MEAN, NORMALIZE, own=SETTINGS), tmp_path / "out", "fp16"
    )
    expected = eager_embeddings(model, letter_tokenizer(), texts, LIMIT)
    for cuda_graph in (True, False):
        encoder = Encoder(tmp_path / "out", [CUDA], cuda_graph)
        for count in (900, 1, 30, 900):
            assert_close(encoder.embed(texts[:count]), expected[:count], 5e-3)


@pytest.mark.parametrize("fails_at", [None, "opening", "capture"])
def test_a_gpus_batches_and_its_way_without_graphs(embedder, monkeypatch, caplog, fails_at):
    """On the CPU, with a session that only pretends to capture."""
    shapes, on_cpu, texts = set(), Encoder(embedder[1], [CPU]), texts_of(700)

    class Pretending(batch_runner.InferenceSession):
        def __init__(self, path, providers, cuda_graph, **options):
            self.captures = cuda_graph
            self.refuse("opening")
            super().__init__(path, [CPU], **options)

        def refuse(self, stage):
            if self.captures and stage == fails_at:
                raise ValueError("the model cannot run with cuda_graph=True, as it is a test")

        def run(self, names, feed):
            self.refuse("capture")
            shapes.add(feed["input_ids"].shape)
            return super().run(names, feed)

    monkeypatch.setattr(batch_runner, "choose_providers", lambda *_: {CUDA: {}})
    monkeypatch.setattr(batch_runner, "InferenceSession", Pretending)
    encoder = Encoder(embedder[1], batch_tokens=4096)
    for count in (700, 9, 1):
        assert_close(encoder.embed(texts[:count]), on_cpu.embed(texts[:count]))
    assert ("without CUDA graphs" in caplog.text) == bool(fails_at) != encoder.session.captures
    if fails_at:
        with pytest.raises(ValueError, match="it is a test"):
            Encoder(embedder[1], cuda_graph=True)
    else:
        assert {length for _, length in shapes} == {16, 32, 48, 64, LIMIT} and (4, 16) in shapes


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(("budget", "limit"), [(1, 9), (300, 500), (16384, 384), (2048, None)])
def test_batches_hold_each_row_once_within_the_budget(fixed, budget, limit):
    lengths = np.random.default_rng(0).integers(1, (limit or 3000) + 1, 2000)
    read, seen, shapes = [], [], set()
    rows = (read.append(i) or Row(i, np.ones(n, np.int64), None) for i, n in enumerate(lengths))
    batcher = Batcher(budget, limit, fixed)
    for batch in batcher.batches([rows]):
        count, length = batch.shape
        assert len(batch.rows) <= count and (count == 1 or count * length <= budget)
        assert max(len(row.ids) for row in batch.rows) <= length <= (limit or length)
        seen += [row.place for row in batch.rows]
        assert len(read) - len(seen) <= budget // 4  # what waits
        shapes.add(batch.shape)
    assert sorted(seen) == list(range(2000)) and (not fixed or len(shapes) <= batcher.shape_count)


def test_tokenising_stays_only_a_little_ahead():
    started = []
    results = prefetched(started.append, range(100))
    next(results)
    results.close()
    assert len(started) <= 4


def test_prompts_case_and_width_are_the_checkpoints(embedder, tmp_path):
    plain = Encoder(embedder[1], [CPU])
    bare, query, passage = plain.embed(["ab", "q: ab", "p: ab"])
    assert_close(plain.embed("AB"), bare)
    assert_close(plain.embed("ab", prompt_name="query"), query)
    assert_close(plain.embed("ab", prompt_name="document"), bare)
    assert_close(plain.embed("ab", prompt="p: ", prompt_name="query"), passage)
    assert not np.allclose(plain.embed("[SEP]"), plain.embed("[sep]"))

    encoder = Encoder(edited(embedder[1], tmp_path, default_prompt_name="passage", truncate_dim=5), [CPU])
    assert_close(encoder.embed("ab"), passage[:5])
    assert_close(encoder.embed("ab", prompt=""), bare[:5])
    encoder = Encoder(edited(embedder[1], tmp_path, pools_prompt=False), [CPU])
    assert_close(encoder.embed("ab"), bare)
    with pytest.raises(ValueError, match="include_prompt=false"):
        encoder.embed("ab", prompt_name="query")


@pytest.mark.parametrize(
    ("given", "options", "error", "message"),
    [
        (None, {}, TypeError, "texts is a NoneType, expected a list of texts"),
        (b"ab", {}, TypeError, "texts is a bytes"),
        ({"a", "b"}, {}, TypeError, "texts is a set"),
        (["a", float("nan")], {}, TypeError, r"texts\[1\] is nan, expected a str"),
        ([("a", "b")], {}, TypeError, r"texts\[0\] is \('a', 'b'\)"),
        (["a"] * 99 + ["\ud800"], {}, ValueError, "text 99 has the lone surrogate"),
        ("a", {"prompt_name": "x"}, ValueError, "prompt_name is 'x', and .* 'passage'"),
        ("a", {"prompt": 1}, TypeError, "prompt is a int"),
    ],
    ids=range(8),
)
@pytest.mark.usefixtures("small_chunks")
def test_wrong_texts(embedder, given, options, error, message):
    with pytest.raises(error, match=message):
        Encoder(embedder[1], [CPU]).embed(given, **options)


def test_wrong_calls_and_folders(embedder, classifier, tmp_path):
    with pytest.raises(ValueError, match=r"no logits .* use embed"):
        Encoder(embedder[1], [CPU]).score(["a"])
    with pytest.raises(ValueError, match=r"no pooling.* use score"):
        Encoder(classifier[1], [CPU]).embed(["a"])
    with pytest.raises(TypeError, match=r"pairs\[1\] is 'ab', expected a pair"):
        Encoder(classifier[1], [CPU]).score([("a", "b"), "ab"])
    with pytest.raises(ValueError, match="batch_tokens is 0"):
        Encoder(embedder[1], [CPU], batch_tokens=0)
    with pytest.raises(ValueError, match="text 1 has the token 'z', which is beyond the model's 20"):
        Encoder(edited(embedder[1], tmp_path, vocab_size=20), [CPU]).embed(["a", "z"])
    with pytest.raises(ValueError, match=r"damaged \(max_seq_length is '9'\)"):
        Encoder(edited(embedder[1], tmp_path, max_seq_length="9"), [CPU])
    with pytest.raises(ValueError, match="export the model again"):
        Encoder(FORMAT_1 / "bert", [CPU])
    with pytest.raises(ValueError, match=r"use ortops\.Generator"):
        Encoder(FORMAT_1 / "t5", [CPU])
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        Encoder(tmp_path / "nothing", [CPU])


def test_a_result_that_is_not_finite_is_an_error(embedder, tmp_path):
    folder = edited(embedder[1], tmp_path)
    model = onnx.load(folder / "model.onnx")
    table = next(x for x in model.graph.initializer if "word_embeddings" in x.name)
    weights = onnx.numpy_helper.to_array(table).copy()
    weights[letter_tokenizer().vocab["z"]] = np.inf
    table.raw_data = weights.tobytes()
    onnx.save(model, folder / "model.onnx")
    with pytest.raises(FloatingPointError, match="NaN or infinity for text 2"):
        Encoder(folder, [CPU]).embed(["a", "b c d", "z", "e"])


def test_progress(embedder, capsys):
    encoder, counts = Encoder(embedder[1], [CPU], batch_tokens=64), []
    encoder.embed(texts_of(20), progress=counts.append)
    assert sum(counts) == 20 and len(counts) > 1 and not capsys.readouterr().err
    encoder.embed(texts_of(20), progress=True)
    assert "encoding 20 texts" in capsys.readouterr().err


def test_it_needs_neither_torch_nor_transformers(embedder):
    code = "import sys, ortops; ortops.Encoder(sys.argv[1], [sys.argv[2]]).embed('a'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, embedder[1], CPU], text=True).split()
    assert not {"torch", "transformers"} & set(modules)


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        (b"\xef\xbb\xbfab\r\n\r\ncd e\r\n", ["ab", "", "cd e"]),
        ("a\x0cb\u2028c\n\n\nd".encode(), ["a\x0cb\u2028c", "", "", "d"]),
        (b"", []),
    ],
)
def test_the_command_gives_a_row_for_each_line(embedder, tmp_path, monkeypatch, content, texts):
    monkeypatch.setattr(embed, "_BLOCK_TEXTS", 2)
    (tmp_path / "in.txt").write_bytes(content)
    paths = map(str, (embedder[1], tmp_path / "in.txt", tmp_path / "out.npy"))
    assert main(["embed", *paths, "--device", "cpu", "--prompt-name", "query"]) == 0
    assert_close(np.load(tmp_path / "out.npy"), Encoder(embedder[1], [CPU]).embed(texts, prompt="q: "))


@pytest.mark.parametrize(
    ("content", "output", "message"),
    [
        (b"a\ncaf\xe9\n", "out.npy", "line 2, is not UTF-8"),
        ("a\nb".encode("utf-16"), "out.npy", "line 1, is not UTF-8"),
        ("a\nb".encode("utf-16-le"), "out.npy", "line 1, has a zero byte"),
        (b"a", "in.txt", "is the file of texts"),
        (b"a", "link.npy", "is the file of texts"),
        (b"a", "other.txt", "expected the name of a .npy file"),
        (b"a", "no/out.npy", "which is not a folder"),
        (b"a\nb\nc\nz", "out.npy", "its own tokenizer (text 0 is line 3 of"),
    ],
)
def test_a_failed_command_changes_nothing(embedder, tmp_path, capsys, monkeypatch, content, output, message):
    monkeypatch.setattr(embed, "_BLOCK_TEXTS", 2)
    folder = edited(embedder[1], tmp_path, vocab_size=20)
    (tmp_path / "in.txt").write_bytes(content)
    (tmp_path / "out.npy").write_bytes(b"earlier")
    (tmp_path / "link.npy").symlink_to("in.txt")
    assert (
        main(["embed", str(folder), str(tmp_path / "in.txt"), str(tmp_path / output), "--device", "cpu"]) == 1
    )
    assert message in capsys.readouterr().err
    assert [(tmp_path / name).read_bytes() for name in ("in.txt", "out.npy")] == [content, b"earlier"]
    assert len(list(tmp_path.iterdir())) == 4


REAL_TEXTS = ["Hi.", "", "  Ünï 日本語 [SEP] ", "The kernel reads each row once. " * 99, "A b c " * 9]


@pytest.mark.hub
@pytest.mark.parametrize(("name", "limit"), [(MINILM, 256), ("sentence-transformers/all-mpnet-base-v2", 384)])
def test_real_embeddings(tmp_path, name, limit):
    model = pretrained(hf.AutoModel, name)
    export_pretrained(name, tmp_path, check=False, verbose=False)
    expected = eager_embeddings(model, hf.AutoTokenizer.from_pretrained(name), REAL_TEXTS, limit)
    assert_close(Encoder(tmp_path, [CPU]).embed(REAL_TEXTS), expected, 1e-4)


@pytest.mark.hub
def test_a_real_reranker(tmp_path):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model = pretrained(hf.AutoModelForSequenceClassification, name)
    export_pretrained(name, tmp_path, check=False, verbose=False)
    pairs = [*zip(REAL_TEXTS, REAL_TEXTS[::-1], strict=True), (REAL_TEXTS[3], REAL_TEXTS[3]), ("", "")]
    expected = eager_logits(model, hf.AutoTokenizer.from_pretrained(name), pairs, 512)
    assert_close(Encoder(tmp_path, [CPU]).score(pairs), expected[:, 0], 1e-4)
