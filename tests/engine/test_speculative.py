"""Generation with a draft head."""

import itertools
import json
import math
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from ortops import _C, DynamicTree, Generator, StaticTree
from ortops.cli import main
from ortops.engine import kv_cache
from ortops.engine.speculative.payoff import Payoff
from ortops.engine.speculative.round import Round
from ortops.engine.speculative.trees import plan_trees, usual_nodes
from ortops.export import EagleHead, export_pretrained
from ortops.frontend.completion import Completion
from ortops.runtime.environment import CPU, CUDA
from tests.support.decoders import MODELS, build, byte_tokenizer, eager_logits, eager_tokens
from tests.support.harness import PROVIDERS, each_device, kernels_of
from tests.support.heads import LAYOUTS, VARIANTS, Checkpoint

# With so few tokens, a random head is often right.
VOCABULARY, POSITIONS = 8, 300
BUSHY = [[0, 1, 5, 11], [0, 1, 5, 12], [0, 1, 6], [0, 1, 7], [0, 2, 8, 13], [0, 2, 9], [0, 3, 10], [0, 4]]
CHAIN = [[0, 1, 2, 3, 4]]
TREES = [None, StaticTree(), DynamicTree(256, 5, 8), StaticTree(100, 4), DynamicTree(2, 1, 1), BUSHY, CHAIN]


def prompts_of(*lengths):
    return [torch.randint(VOCABULARY, (length,)).tolist() for length in lengths]


@pytest.fixture(scope="module")
def model():
    settings = {"vocab_size": VOCABULARY, "num_hidden_layers": 5, "max_position_embeddings": POSITIONS}
    return build("llama_wide", **settings, eos_token_id=None)


def exported(model, layout, root, **options):
    head = Checkpoint(model, layout).save(root / "head")
    export_pretrained(model, root / "out", draft=head, verbose=False, **options)
    return root / "out"


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return exported(model, "eagle3", tmp_path_factory.mktemp("speculative"))


def pair(folder, device, **options):
    """With the head, and without."""
    both = [Generator(folder, [PROVIDERS[device]], draft=draft, **options) for draft in (None, False)]
    both[0]._engine.core.looks_ahead = True  # as on a GPU
    return both


@each_device
def test_speculative_greedy_output_is_the_models_for_every_tree(model, folder, device):
    generator, plain = pair(folder, device, chunk_tokens=90)
    assert generator.draft and not plain.draft
    for lengths in ((1,), (70, 1, 31), (200,)):
        prompts = prompts_of(*lengths)
        expected = [eager_tokens(model, prompt, 40) for prompt in prompts]
        assert plain.generate(prompts, 40) == expected
        assert plain.statistics.tokens_per_round == 1
        for tree in TREES:
            assert generator.generate(prompts, 40, tree=tree) == expected
            assert generator.statistics.decoded_tokens == 39 * len(prompts)
            assert generator.statistics.tokens_per_round > 1 or tree != TREES[2]
    assert generator.generate(prompts, 1) == [expected[0][:1]]
    assert (generator.generate([]), generator.generate([[5]], 0)) == ([], [[]])
    torch.testing.assert_close(generator.logits(prompts), plain.logits(prompts))


@each_device
@pytest.mark.parametrize("layout", [*LAYOUTS, *VARIANTS])
def test_speculative_rounds_accept_what_the_checkpoint_drafts(model, tmp_path, device, layout):
    """The tokens are right with any drafts. Only the count of rounds shows that the head ran as it should."""
    head, prompts = Checkpoint(model, layout), prompts_of(30, 1, 9)  # whose prefills end in one step
    generator, plain = pair(exported(model, layout, tmp_path), device, chunk_tokens=24)
    answers = plain.generate(prompts, 30, 3.0, seed=0)
    for tree in ([BUSHY, [[0, 1], [0, 2, 3]], CHAIN], DynamicTree(20, 3, 4)):
        trees = tree if isinstance(tree, list) else [tree] * 3
        assert generator.generate(prompts, 30, 3.0, seed=0, tree=tree) == answers
        assert generator.statistics.rounds == sum(map(head.rounds, prompts, answers, trees)) < 3 * 29


@each_device
@pytest.mark.parametrize("tree", [DynamicTree(64, 5, 8), BUSHY], ids=["dynamic", "fixed"])
def test_speculative_rows_end_on_their_own_and_at_the_caches_end(model, folder, device, tree):
    for max_length in (None, 256, 21):
        generator, plain = pair(folder, device, max_length=max_length)
        end = max_length or POSITIONS
        prompts = prompts_of(3, end - 20, end - 7, end - 2, end - 1, end)
        for temperature, eos in itertools.product((0, 2.0), ([], [3], [0, 5])):
            options = {"seed": 1, "eos_token_ids": eos}
            pieces, expected = (
                sorted(each.stream(prompts, 24, temperature, **options, **extra), key=lambda x: x.prompt)
                for each, extra in ((generator, {"tree": tree}), (plain, {}))
            )
            assert pieces == expected
    assert {piece.end for piece in pieces} >= {"eos", "cache"}


@each_device
@pytest.mark.parametrize("tree", [DynamicTree(12, 3, 3), [[0, 1, 3], [0, 2]]], ids=["dynamic", "fixed"])
def test_speculative_samples_follow_the_models_distribution(model, folder, device, tree):
    prompt, temperature, top_k, count = [1, 2, 3], 1.5, 4, 4

    def chance_of(answer):
        logits = eager_logits(model, prompt + list(answer[:-1]))[len(prompt) - 1 :] / temperature
        chances = logits.where(logits >= logits.topk(top_k).values[:, -1:], -math.inf).softmax(1)
        return chances[range(len(answer)), answer].prod().item()

    generator, drawn = Generator(folder, [PROVIDERS[device]]), Counter()
    for seed in range(8):
        drawn.update(
            map(
                tuple,
                generator.generate([prompt] * 500, count, temperature, top_k=top_k, seed=seed, tree=tree),
            )
        )
        assert generator.statistics.tokens_per_round > 1.05
    expected = {answer: drawn.total() * chance_of(answer) for answer in drawn}
    assert min(expected.values()) > 0
    cells = [(drawn[answer], mean) for answer, mean in expected.items() if mean >= 10]
    cells.append(tuple(drawn.total() - sum(column) for column in zip(*cells, strict=True)))
    chi_square, freedom = sum((seen - mean) ** 2 / mean for seen, mean in cells), len(cells) - 1
    assert freedom > 30
    assert torch.special.gammaincc(torch.tensor(freedom / 2), torch.tensor(chi_square / 2)) > 1e-3


# These give a head its features as some other family does.
LIKE_OTHERS = ("gemma", "gemma3", "phi3", "granite4", "smollm3", "ministral", "mixtral", "qwen2_moe")
DRAFTED = [
    name for name in MODELS if not name.startswith(("t5", "whisper", "llama_")) and name not in LIKE_OTHERS
]


@each_device
@pytest.mark.parametrize("name", [*DRAFTED, "llama_biased"])
def test_speculative_heads_for_every_family(tmp_path, device, name):
    model, prompts = build(name, vocab_size=VOCABULARY, eos_token_id=None), prompts_of(12, 3)
    for version in (1, 3):
        export_pretrained(model, tmp_path, draft=EagleHead.for_model(model, version), verbose=False)
        generator, plain = pair(tmp_path, device)
        expected = plain.generate(prompts, 30, 2.0, seed=0)
        assert generator.generate(prompts, 30, 2.0, seed=0, tree=StaticTree(60)) == expected
        assert generator.statistics.tokens_per_round > 1.2


@each_device
@pytest.mark.parametrize("form", ["stock", "unfused", "no graph"])
def test_speculative_without_kernels_or_graphs(model, folder, tmp_path, device, form):
    path = exported(model, "eagle3", tmp_path, fused=False) if form == "unfused" else folder
    generator = Generator(
        path, [PROVIDERS[device]], False if form == "no graph" else None, kernels=form != "stock"
    )
    usual, prompts = Generator(folder, [PROVIDERS[device]]), prompts_of(5, 9)
    for tree in (DynamicTree(20, 3, 4), BUSHY):
        answers = [each.generate(prompts, 16, 3.0, seed=0, tree=tree) for each in (generator, usual)]
        assert (answers[0], generator.statistics.rounds) == (answers[1], usual.statistics.rounds)


@each_device
@pytest.mark.parametrize("options", [{"dtype": "fp16"}, {"dtype": "bf16"}, {"quantize": "int8"}], ids=str)
def test_speculative_rounded_models_choose_tokens_that_are_best_within_rounding(
    model, tmp_path, device, options
):
    calibration = [{"input_ids": torch.tensor(prompts_of(40, 40))} for _ in range(8)]
    options = options | ({"calibration": calibration} if "quantize" in options else {})
    generator, prompts = (
        Generator(exported(model, "eagle", tmp_path, **options), [PROVIDERS[device]]),
        prompts_of(9, 4),
    )
    for prompt, answer in zip(prompts, generator.generate(prompts, 30, tree=StaticTree(32)), strict=True):
        logits = generator.logits([prompt + answer[:-1]])[0][len(prompt) - 1 :]
        assert (logits.max(1) - logits[range(30), answer]).max() <= 0.05 * logits.std()


@each_device
def test_speculative_streams_may_interleave_and_be_dropped(model, folder, device):
    generator, prompts = Generator(folder, [PROVIDERS[device]]), prompts_of(6, 11)
    first, second = (generator.stream([prompt], 20) for prompt in prompts)
    found = [[piece.token for piece in row] for row in zip(*zip(first, second, strict=True), strict=True)]
    assert found == [eager_tokens(model, prompt, 20) for prompt in prompts]
    assert len(list(itertools.islice(generator.stream(prompts[:1], 20), 5))) == 5
    assert generator.generate(prompts[1:], 20) == found[1:]


def test_speculative_tokens_after_an_end_or_a_stop_are_dropped():
    def pieces_of(*tokens, stops=()):
        row = Completion(0, 1, {"length": 4}, [9], stops, lambda ids: "".join(map(str, ids)))
        row.add(*tokens)
        return [(piece.text, piece.end) for piece in row.pieces()]

    assert pieces_of(1, 9, 2) == [("1", None), ("9", "eos")]
    assert pieces_of(1, 2, 3, 4, 5)[3:] == [("4", "length")]
    assert pieces_of(1, 2, 3, 9, stops=["23"]) == [("1", None), ("", None), ("", "stop")]
    assert pieces_of(1, -1, 2) == [("1", None)]


@pytest.mark.gpu
@pytest.mark.parametrize("tree", [DynamicTree(), BUSHY], ids=["dynamic", "fixed"])
def test_speculative_round_is_two_graphs_and_one_wait(folder, tree, monkeypatch):
    generator, calls = Generator(folder, [CUDA]), Counter()
    for _ in range(2):
        generator.generate([[1, 2, 3]], 60, tree=tree)

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: (calls.update([name]), original(*given))[1])

    for owner, name in (
        (_C, "copy"),
        (_C.Event, "wait"),
        (_C.CudaGraph, "start"),
        (type(generator.session), "run_with_iobinding"),
    ):
        count(owner, name)
    kernels = kernels_of(lambda: generator.generate([[1, 2, 3]], 60, tree=tree))
    rounds = generator.statistics.rounds
    # The prefill is one wait, and a graph each for the model, the draft head and the first tree.
    assert calls == {"wait": rounds + 1, "start": 2 * rounds + 3}
    assert sum("eagle_move" in name for name in kernels) >= rounds


@each_device
def test_speculative_penalties_and_logprobs_follow_each_path(folder, device):
    generator, plain = pair(folder, device)
    prompts = prompts_of(12, 5, 3)
    options = {"repetition_penalty": [1.3, 1, 1], "frequency_penalty": [0, 0.2, 0], "logprobs": [2, None, 0]}
    options |= {"no_repeat_ngram_size": [0, 4, 0], "bad_words_ids": [[1, 2, 3]], "seed": 0}
    found, expected = (
        sorted(each.stream(prompts, 40, [0, 1.5, 2], **options, **extra), key=lambda x: x.prompt)
        for each, extra in ((generator, {"tree": StaticTree(60)}), (plain, {}))
    )
    assert generator.statistics.tokens_per_round > 1.3
    assert [piece[:4] for piece in found] == [piece[:4] for piece in expected]
    torch.testing.assert_close([x[4:] for x in found], [x[4:] for x in expected], atol=1e-4, rtol=0)


@each_device
def test_speculative_requests_join_leave_and_are_preempted(model, tmp_path, device, monkeypatch):
    monkeypatch.setattr(kv_cache, "BLOCK_SIZE", 16)
    windowed = build("qwen2", vocab_size=VOCABULARY, eos_token_id=None)
    export_pretrained(windowed, tmp_path, draft=EagleHead.for_model(windowed), check=False, verbose=False)
    _, plain = pair(tmp_path, device)
    generator = Generator(tmp_path, [PROVIDERS[device]], chunk_tokens=32, max_batch=5, cache_bytes=170_000)
    generator._engine.core.looks_ahead = True
    (shared,) = prompts_of(40)
    prompts = [shared[: 5 * n] + own for n, own in enumerate(prompts_of(*range(1, 13)))]
    counts = torch.randint(1, 60, (12,)).tolist()
    expected = plain.generate(prompts, counts, 2.0, seed=0)
    for tree in (BUSHY, DynamicTree(12, 3, 3), None):
        assert generator.generate(prompts, counts, 2.0, seed=0, tree=tree) == expected
        assert generator.statistics.tokens_per_round > 1 and generator.statistics.cached_tokens


@pytest.mark.parametrize(("tokens_each", "least", "most"), [(1.1, 0.0, 0.08), (2.0, 0.99, 1.0)])
def test_speculative_drafting_stops_where_it_does_not_pay(tokens_each, least, most):
    payoff, rounds = Payoff(), 0
    for _ in range(5000):
        rounds += payoff.drafts
        payoff.note_round(1.5, tokens_each) if payoff.drafts else payoff.note_step(1.0)
    assert least < rounds / 5000 <= most
    for _ in range(2200):  # and it tries again
        payoff.note_round(1.5, 3.0) if payoff.drafts else payoff.note_step(1.0)
    assert payoff.drafts


def test_speculative_a_useless_head_is_left_out_of_most_steps(tmp_path, monkeypatch):
    model = build("llama", eos_token_id=None)
    export_pretrained(model, tmp_path, draft=EagleHead.for_model(model), check=False, verbose=False)
    generator, plain = pair(tmp_path, "cpu")
    rounds, verify = [], Round.verify
    monkeypatch.setattr(Round, "verify", lambda *given: rounds.append(verify(*given)))
    for seed in range(3):
        assert generator.generate([[5]], 250, 2.0, seed=seed) == plain.generate([[5]], 250, 2.0, seed=seed)
    assert 0 < len(rounds) < 250


def test_speculative_commands(tmp_path, capsys):
    tokenizer, out = byte_tokenizer(), str(tmp_path / "out")
    model = build("llama", vocab_size=len(tokenizer))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    EagleHead.for_model(model).save_pretrained(tmp_path / "head")
    assert main(["export", str(tmp_path / "model"), out, "--draft", str(tmp_path / "head")]) == 0
    assert "draft logits" in capsys.readouterr().err
    printed = []
    for flags in (["--no-draft"], [], ["--tree", "static", "--nodes", "9", "--depth", "2"]):
        assert main(["generate", out, "Why?", "--max-new-tokens", "12", *flags]) == 0
        printed.append(capsys.readouterr())
    assert len({text.out for text in printed}) == 1
    assert ["tokens a round" in text.err for text in printed] == [False, True, True]

    assert main(["export", str(tmp_path / "model"), out]) == 0
    assert not list((tmp_path / "out").glob("draft*"))
    assert main(["generate", out, "Why?", "--nodes", "9"]) == 1
    assert "has no draft head" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ([[0, 2]], r"tree is malformed: paths\[0\].*node 2 is out of order"),
        ([CHAIN, [[1]]], r"paths\[1\].*does not start at the root"),
        ([[0, 1, 3], [0, 2, 3]], "node 3 has the parents 1 and 2"),
        ([[0, 256]], "the node 256, expected ids from 0 to 255"),
        ([[0]], "no node but the root"),
        ([], "no node but the root"),
        ([CHAIN] * 3, "paths for 3 prompts, and there are 2"),
        ([[0, 1.0]], "expected a DynamicTree"),
        ("static", "expected a DynamicTree"),
        ([[0, child] for child in range(1, 8)], "more children than the draft head's 6 tokens"),
        (DynamicTree(200, 100, 6), "tree is too large"),
    ],
)
def test_speculative_trees_that_are_refused(folder, tree, message):
    with pytest.raises(ValueError, match=message):
        Generator(folder, [CPU]).stream([[1], [2]], tree=tree)


@pytest.mark.parametrize(
    ("batch", "weight_bytes", "on_gpu", "shape"),
    [
        (1, 16e9, True, (32, 5, 8)),
        (8, 16e9, True, (16, 5, 4)),
        (99, 16e9, True, (4, 3, 2)),
        (1, 2e8, True, (8, 4, 2)),
        (1, 16e9, False, (4, 3, 2)),
    ],
)
def test_speculative_default_trees(batch, weight_bytes, on_gpu, shape):
    assert plan_trees(None, batch, 99, usual_nodes(batch, weight_bytes, on_gpu))[0].shape == (*shape, True)


def test_speculative_options_that_are_refused(folder):
    for options in ({"nodes": 1}, {"nodes": 257}, {"depth": 0}, {"width": 33}, {"nodes": 8.0}):
        with pytest.raises(ValueError, match=f"{next(iter(options))} is"):
            DynamicTree(**options)
    with pytest.raises(ValueError, match="needs a draft head"):
        Generator(folder, [CPU], draft=False).generate([[1]], tree=CHAIN)


def test_speculative_damaged_folders(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    np.save(copy / "draft_tokens.npy", np.arange(3, 9, dtype=np.int32))
    with pytest.raises(ValueError, match="does not map the draft head's tokens"):
        Generator(copy, [CPU])
    (copy / "draft_tokens.npy").write_bytes(b"")
    with pytest.raises(ValueError, match=r"draft_tokens\.npy is damaged"):
        Generator(copy, [CPU])
    (copy / "draft.onnx").unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks draft\.onnx"):
        Generator(copy, [CPU])
    assert json.loads((folder / "ortops.json").read_text())["format_version"] == 2
