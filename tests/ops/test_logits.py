"""AdjustLogits and TokenLogProbs."""

import math

import pytest
import torch
import transformers as hf

import ortops
from ortops.export import functional, reference
from tests.support import memo
from tests.support.harness import each_backend, each_eager, each_float, each_kernel
from tests.support.logits_cases import (
    ALWAYS,
    adjust_inputs,
    ints,
    mask_inputs,
    rule_inputs,
    sequence_inputs,
    timestamp_inputs,
)
from tests.support.op_models import OpCall, direct_model
from tests.support.runners import OpRunner

REQUIRED = "logits input_ids history history_starts prompt_lengths"
RULES = "rule_tokens rule_bias rule_until rule_spans"


@memo.by_content
def exact(inputs):
    return [reference.adjust_logits(**inputs | {"logits": inputs["logits"].double()})]


def adjusted(backend, inputs):
    return OpRunner(backend, "adjust_logits")(inputs)[0]


def check(backend, inputs):
    found = adjusted(backend, inputs)
    torch.testing.assert_close(found, exact(inputs)[0].float(), rtol=1e-5, atol=2e-5)
    return found


@each_backend
@each_float
def test_all_settings(backend, dtype):
    for nodes, vocabulary in ((1, 1), (1, 50), (7, 4096), (3, 9001)):
        check(backend, adjust_inputs([30, 0, 600, 1, 9], nodes, vocabulary, dtype))


@each_backend
@pytest.mark.parametrize(
    "names",
    ["", RULES, "repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size"],
)
def test_each_setting_alone_on_a_chain(backend, names):
    inputs = adjust_inputs([30, 0, 80, 1], 4, 50, torch.float32)
    found = check(backend, {name: inputs[name] for name in f"{REQUIRED} {names}".split()})
    assert torch.equal(found, inputs["logits"]) == (not names)


@each_backend
def test_token_masks_follow_the_other_settings(backend):
    for nodes, vocabulary, masks in ((1, 1, 1), (1, 64, 0), (2, 50, 3), (3, 9001, 3)):
        inputs = adjust_inputs([30, 0, 9], nodes, vocabulary, torch.float16)
        check(backend, inputs | mask_inputs(3 * nodes, vocabulary, masks))


@each_backend
def test_a_mask_has_its_first_token_in_the_lowest_bit(backend):
    inputs = sequence_inputs(torch.zeros(2, 35), [[0], [0]], [[], []], [1, 1])
    inputs |= {"token_masks": ints([[0, 0], [1 - 2**31, 4]]), "mask_rows": ints([1, -1])}
    found = adjusted(backend, inputs)
    assert found[0].isfinite().nonzero()[:, 0].tolist() == [0, 31, 34] and not found[1].any()


@each_kernel
def test_long_histories_many_rules_and_the_largest_tree(backend):
    inputs = adjust_inputs([5000, 1100], 1, 128256, torch.bfloat16, rules=3000)
    assert torch.equal(check(backend, inputs), adjusted(backend, inputs))
    check(backend, adjust_inputs([3], 256, 20, torch.float16, rules=6))


@each_backend
def test_neutral_settings_change_no_logit(backend):
    logits = torch.randn(2, 5000).half()
    logits[:, :3] = torch.tensor([-math.inf, math.inf, math.nan])
    inputs = sequence_inputs(logits, [[1], [2]], [[], [0, 1, 2, 3, 3]], [9, 1])
    inputs |= {name: torch.zeros(2) for name in ("presence_penalty", "frequency_penalty")}
    inputs |= {"repetition_penalty": torch.ones(2), "no_repeat_ngram_size": ints([0, 0])}
    for rules in (rule_inputs([], [[0, 0]] * 2), rule_inputs([([4], 1, ALWAYS)], [[0, 0], [1, 1]])):
        found = adjusted(backend, inputs | rules)
        torch.testing.assert_close(found, logits.float(), rtol=0, atol=0, equal_nan=True)


@each_backend
def test_penalties_count_the_new_tokens_on_a_rows_path(backend):
    inputs = sequence_inputs(torch.zeros(4, 6), [[2, 3, 2, -1]], [[0, 1, 1, 2]], [2])
    inputs["ancestors"] = torch.tensor([[[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 1], [0, 0, 0, 1]]]).bool()
    inputs |= {"presence_penalty": torch.tensor([10.0]), "frequency_penalty": torch.tensor([1.0])}
    assert (-adjusted(backend, inputs)).tolist() == [
        [0, 11, 12, 0, 0, 0],
        [0, 11, 12, 11, 0, 0],
        [0, 11, 13, 0, 0, 0],
        [0, 11, 11, 0, 0, 0],
    ]


@each_backend
@pytest.mark.parametrize("ngram_size", [1, 2, 4])
def test_agreement_with_hugging_faces_processors(backend, ngram_size):
    batch, prompt, eos = 24, 6, 9
    biases, bad_words = [[[1], 2.5], [[2, 3], -1.5], [[1, 2, 11], 4.0]], [[12], [1, 13], [2, 2, 3]]
    rules = [(word, bias, ALWAYS) for word, bias in biases] + [
        (word, -math.inf, ALWAYS) for word in bad_words
    ]
    rules += [([eos], -math.inf, 3), ([14], -math.inf, ALWAYS), ([15], -math.inf, 1)]
    processors = hf.LogitsProcessorList(
        [
            hf.SequenceBiasLogitsProcessor(biases),
            hf.RepetitionPenaltyLogitsProcessor(1.3),
            hf.NoRepeatNGramLogitsProcessor(ngram_size),
            hf.NoBadWordsLogitsProcessor(bad_words, eos),
            hf.MinNewTokensLengthLogitsProcessor(prompt, 3, eos),
            hf.SuppressTokensLogitsProcessor([14]),
            hf.SuppressTokensAtBeginLogitsProcessor([15], prompt),
        ]
    )
    op = OpRunner(backend, "adjust_logits")
    for length in (prompt, prompt + 2, prompt + 3, 40):
        ids, logits = torch.randint(1, 4, (batch, length)), torch.randn(batch, 20)
        inputs = sequence_inputs(logits, ids[:, -1:].tolist(), ids[:, :-1].tolist(), [prompt] * batch)
        inputs["repetition_penalty"] = torch.full((batch,), 1.3)
        inputs["no_repeat_ngram_size"] = ints([ngram_size] * batch)
        (found,) = op(inputs | rule_inputs(rules, [[0, len(rules)]] * batch))
        torch.testing.assert_close(found, processors(ids, logits.clone()))


@each_backend
@each_float
def test_timestamp_rules(backend, dtype):
    sizes = [(8, 20, 1), (8, 9, 4), (8, 7, 1), (1030, 2500, 2)] + [(50364, 51865, 1)] * (
        "body" not in backend
    )
    for first, vocabulary, nodes in sizes:
        inputs = timestamp_inputs(first, vocabulary, nodes, dtype)
        assert torch.equal(check(backend, inputs)[-1], inputs["logits"][-1].float())


@each_backend
def test_timestamp_rules_follow_the_other_settings(backend):
    inputs = adjust_inputs([30, 0, 80, 1, 5], 4, 50, torch.float32)
    check(backend, inputs | {"timestamp_ids": ints([[20, 25, 30]] * 4 + [[-(2**31), 2**31 - 1, -1]])})


@each_backend
def test_timestamp_rules_hide_no_overflow(backend):
    logits = torch.zeros(5, 12)
    logits[0, 1], logits[1, 1], logits[2, 9], logits[3, 9] = math.nan, math.inf, math.nan, math.inf
    inputs = sequence_inputs(logits, [[1]] * 5, [[0, 6]] * 5, [1] * 5) | {
        "timestamp_ids": ints([[3, 6, 8]] * 5)
    }
    expected = logits.clone()
    expected[:, 5:7] = expected[4, :6] = -math.inf
    for found in (adjusted(backend, inputs), reference.adjust_logits(**inputs)):
        torch.testing.assert_close(found, expected, equal_nan=True)


@each_backend
def test_agreement_with_hugging_faces_timestamp_rules(backend):
    batch, prompt, eos, first = 40, 2, 6, 10
    config = hf.GenerationConfig(
        eos_token_id=eos, no_timestamps_token_id=first - 1, max_initial_timestamp_index=3
    )
    processor, op = hf.WhisperTimeStampLogitsProcessor(config, prompt), OpRunner(backend, "adjust_logits")
    for length in range(prompt, prompt + 6):
        ids, logits = torch.randint(20, (batch, length)), 2 * torch.randn(batch, 20)
        inputs = sequence_inputs(logits, ids[:, -1:].tolist(), ids[:, :-1].tolist(), [prompt] * batch)
        (found,) = op(inputs | {"timestamp_ids": ints([[eos, first, first + 3]] * batch)})
        torch.testing.assert_close(found, processor(ids, logits.clone()))


@each_eager
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("history_starts", 2**31 - 1, "history_starts gives request 1 the span 5 to 2147483647"),
        ("history_starts", -(2**31), "history_starts gives request 1 the span 5 to -2147483648"),
        ("rule_spans", 41, "within the 40 rules"),
        ("rule_spans", -1, "within the 40 rules"),
        ("prompt_lengths", -(2**31), r"prompt_lengths\[1\] is -2147483648"),
        ("repetition_penalty", 0, r"repetition_penalty\[1\] is 0"),
        ("presence_penalty", math.inf, r"presence_penalty\[1\] is inf"),
        ("frequency_penalty", math.nan, r"frequency_penalty\[1\] is nan"),
        ("no_repeat_ngram_size", -1, r"no_repeat_ngram_size\[1\] is -1"),
    ],
)
def test_wrong_values_spare_the_other_requests(backend, name, value, message):
    inputs = adjust_inputs([5, 8], 1, 50, torch.float32)
    expected = adjusted(backend, inputs)
    inputs[name][-1] = value
    if backend == "eager-cpu":
        with pytest.raises(ValueError, match=f"AdjustLogits: .*{message}"):
            adjusted(backend, inputs)
    else:
        assert torch.equal(adjusted(backend, inputs)[0], expected[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": torch.ones(5, 9)}, r"logits has shape \[5, 9\], expected \[6, 9\]"),
        ({"logits": torch.ones(6, 0)}, "a vocabulary that is not empty"),
        ({"input_ids": torch.ones(2, 257).int()}, "at most 256 rows"),
        ({"history": torch.ones(2, 5).int()}, "history has shape"),
        ({"history_starts": ints([0, 1])}, "history_starts has shape"),
        ({"ancestors": torch.ones(2, 3, 4).bool()}, "ancestors has shape"),
        ({"presence_penalty": torch.ones(6)}, "presence_penalty has shape"),
        ({"rule_until": None}, "rule_tokens needs rule_until"),
        ({"rule_tokens": None}, "rule_bias needs rule_tokens"),
        ({"rule_tokens": torch.ones(40, 0).int()}, "a token for each rule"),
        ({"rule_spans": ints([0, 1])}, "rule_spans has shape"),
        ({"timestamp_ids": torch.ones(2, 2).int()}, "timestamp_ids has shape"),
    ],
)
def test_mistakes_in_adjust_logits(changes, message):
    with pytest.raises(ValueError, match=f"AdjustLogits: .*{message}"):
        functional.adjust_logits(**adjust_inputs([5, 8], 3, 9, torch.float32) | changes)


def test_the_body_of_adjust_logits_needs_opset_16():
    model = direct_model(OpCall("adjust_logits", adjust_inputs([5], 1, 9, torch.float32), {}))
    model.opset_import[0].version = 15
    with pytest.raises(ValueError, match="AdjustLogits: the model has opset 15, and its body needs 16"):
        ortops.attach_bodies(model)


def check_log_probs(backend, logits, tokens, top):
    op = OpRunner(backend, "token_log_probs", top=top)
    found = op({"logits": logits, "tokens": ints(tokens)})
    chosen, ids, best = reference.token_log_probs(logits.double(), ints(tokens), top)
    expected = [chosen.float(), ids, best.float()]
    torch.testing.assert_close(found[1], ids, rtol=0, atol=0)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=op.slack * 4e-6, equal_nan=True)
    return found


@each_backend
@each_float
def test_log_probs_and_ties(backend, dtype):
    for vocabulary, top in (
        (1, 1),
        (7, 7),
        (1000, 0),
        (1025, 32),
        (9001 if "body" in backend else 128256, 20),
    ):
        logits = (4 * torch.randn(5, vocabulary)).to(dtype)
        logits[1], logits[2, 1::2] = -3, -math.inf
        logits[3, ::1024] = 30  # one thread has all of the best
        check_log_probs(backend, logits, [0, vocabulary - 1, vocabulary // 2, -1, vocabulary], top)


@each_backend
def test_rows_without_probabilities_give_nan(backend):
    logits = torch.randn(4, 3000)
    logits[0, 0], logits[1, 5], logits[2], logits[3, 1:] = math.nan, math.inf, -math.inf, -math.inf
    chosen, _, best = check_log_probs(backend, logits, [1] * 4, 2)
    assert chosen[:3].isnan().all() and best[3].tolist() == [0, -math.inf]


@each_backend
def test_no_rows(backend):
    check_log_probs(backend, torch.ones(0, 9), [], 2)
    inputs = sequence_inputs(torch.ones(0, 9), [], [], []) | {"input_ids": torch.ones(0, 1).int()}
    settings = {"repetition_penalty": torch.ones(0), "timestamp_ids": torch.ones(0, 3).int()}
    assert adjusted(backend, inputs | settings).shape == (0, 9)


@pytest.mark.parametrize(
    ("vocabulary", "tokens", "top", "message"),
    [
        (9, 2, 10, "top is 10"),
        (99, 2, 33, "top is 33"),
        (9, 2, -1, "top is -1"),
        (9, 3, 0, "tokens has shape"),
    ],
)
def test_mistakes_in_token_log_probs(vocabulary, tokens, top, message):
    with pytest.raises(ValueError, match=f"TokenLogProbs: {message}"):
        functional.token_log_probs(torch.ones(2, vocabulary), torch.zeros(tokens).int(), top)
