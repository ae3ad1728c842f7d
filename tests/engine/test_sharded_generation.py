"""Decoders that are split over real ranks."""

import itertools
import json

import onnx
import pytest
import transformers as hf

from ortops import Generator
from ortops.cli import main
from ortops.export import EagleHead, export_pretrained
from ortops.runtime.environment import CPU
from tests.support.decoders import build, byte_tokenizer, token_lists
from tests.support.harness import PROVIDERS, each_device
from tests.support.hub import SMOLLM, pretrained
from tests.support.ranks.launch import run_ranks, torchrun


@pytest.mark.parametrize("name", ["llama_biased", "qwen3", "gemma2", "gpt2", "bloom"])
def test_each_rank_has_its_heads_and_two_all_reduces_a_layer(tmp_path, name):
    model = build(name)
    export_pretrained(model, tmp_path, check=False)
    assert export_pretrained(model, tmp_path, tp=2).errors["logits"] < 1e-5
    assert not list(tmp_path.glob("model.onnx*"))
    for rank in range(2):
        nodes = onnx.load(tmp_path / f"model.rank{rank}.onnx").graph.node
        sums = [node for node in nodes if node.op_type == "AllReduce"]
        assert len(sums) == 2 * model.config.num_hidden_layers
        assert all(later.input[1] == earlier.output[0] for earlier, later in itertools.pairwise(sums))
        heads = {a.i for node in nodes for a in node.attribute if a.name == "num_heads"}
        assert heads == {model.config.num_attention_heads // 2}
    with pytest.raises(ValueError, match=r"is sharded.*torchrun --nproc-per-node 2"):
        Generator(tmp_path, [CPU])


def tokens_of_two_ranks(folder, device, prompts):
    printed = "".join(run_ranks(2, "generate", device, folder, json.dumps(prompts)))
    return [json.loads(line) for line in printed.splitlines() if line.startswith("{")]


@each_device
def test_bloom_on_two_ranks_gives_the_unsharded_tokens(tmp_path, device):
    tokenizer, prompts = byte_tokenizer(), token_lists(70, 5)
    model = build("bloom", vocab_size=len(tokenizer))
    for tp in (1, 2):
        export_pretrained(model, tmp_path / str(tp), tp=tp, tokenizer=tokenizer)
    whole = Generator(tmp_path / "1", [PROVIDERS[device]])
    first, second = tokens_of_two_ranks(tmp_path / "2", device, prompts)
    assert first == second
    assert first["greedy"] == whole.generate(prompts, 24)
    assert first["seeded"] == whole.generate(prompts, 24, 1.0, seed=5)
    if device == "cuda":
        arguments = ["generate", tmp_path / "2", "Hi", "--raw", "--max-new-tokens", 9, "--device", "cuda:0"]
        assert torchrun(2, "ortops", *arguments).stderr.count("tokens/s") == 1


@each_device
def test_speculative_decoding_on_two_ranks(tmp_path, device):
    model, prompts = build("llama", vocab_size=8, eos_token_id=None), [[1, 2, 3], [4] * 9]
    export_pretrained(model, tmp_path / "1")
    report = export_pretrained(model, tmp_path / "2", tp=2, draft=EagleHead.for_model(model))
    assert list(report.errors) == ["logits", "features", "draft states", "draft logits"]
    first, second = tokens_of_two_ranks(tmp_path / "2", device, prompts)
    assert first == second
    assert first["seeded"] == Generator(tmp_path / "1", [PROVIDERS[device]]).generate(
        prompts, 24, 1.0, seed=5
    )


@pytest.mark.hub
def test_smollm2_on_three_ranks_gives_the_unsharded_text(tmp_path):
    pretrained(hf.AutoModelForCausalLM, SMOLLM)
    # test_decoders.py checks the same unsharded export.
    for tp, options in (("1", ["--no-check"]), ("3", [])):
        assert main(["export", SMOLLM, str(tmp_path / tp), "--dtype", "fp32", "--tp", tp, *options]) == 0
    question = "Why is the sky blue?"
    whole = Generator(tmp_path / "1", [CPU])
    expected = whole.generate(question, 64, chat=True)
    assert whole.statistics.decoded_tokens == 63
    done = torchrun(
        3, "ortops", "generate", tmp_path / "3", question, "--max-new-tokens", 64, "--device", "cpu"
    )
    assert done.stdout == expected + "\n"
    assert done.stderr.count("tokens/s") == 1
