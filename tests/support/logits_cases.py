"""AdjustLogits' inputs."""

import torch

ALWAYS = 2**31 - 1  # as a rule_until


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def sequence_inputs(logits, input_ids, histories, prompt_lengths):
    return {
        "logits": logits,
        "input_ids": ints(input_ids),
        "history": ints([token for history in histories for token in history]),
        "history_starts": ints([0, *map(len, histories)]).cumsum(0).int(),
        "prompt_lengths": ints(prompt_lengths),
    }


def rule_inputs(rules, spans):
    """Each rule is (word, bias, until)."""
    longest = max((len(word) for word, *_ in rules), default=1)
    return {
        "rule_tokens": ints([[-1] * (longest - len(word)) + word for word, *_ in rules]).view(-1, longest),
        "rule_bias": torch.tensor([bias for _, bias, _ in rules], dtype=torch.float32),
        "rule_until": ints([until for *_, until in rules]),
        "rule_spans": ints(spans),
    }


def mask_inputs(rows, vocabulary, masks=3):
    words = torch.randint(-(2**31), 2**31, (masks, -(-vocabulary // 32)), dtype=torch.int32)
    return {"token_masks": words, "mask_rows": (torch.arange(rows).int() + 1) % (masks + 1) - 1}


def timestamp_inputs(first, vocabulary, nodes, dtype):
    """Requests in each state of Whisper's grammar, of which the last has no timestamps."""
    time, word = min(first + 2, vocabulary - 1), 1
    news = [[], [first], [word], [first, word], [first, word, time], [first, word, time, time]]
    news = [*news, [first, word, time, time, *[word] * 300], [vocabulary, word]] * 3 + [[first]]
    sequences = [[time, word, time, *new] for new in news]
    input_ids = [
        sequence[-1:] + ints([word, time, -1])[torch.randint(3, (nodes - 1,))].tolist()
        for sequence in sequences
    ]
    logits = torch.randn(len(news), nodes, vocabulary)
    logits[:8, :, first:] += 9  # the timestamps win
    logits[8:16, :, first:] -= 9
    histories = [sequence[:-1] for sequence in sequences]
    inputs = sequence_inputs(logits.flatten(0, 1).to(dtype), input_ids, histories, [3] * len(news))
    return inputs | {"timestamp_ids": ints([[first - 4, first, first + 3]] * (len(news) - 1) + [[0, 0, 0]])}


def adjust_inputs(lengths, nodes, vocabulary, dtype, rules=40):
    """With every input, and a history of each length. Few ids recur, so that words and n-grams match."""
    batch, recurring = len(lengths), torch.tensor([0, vocabulary - 1, vocabulary // 2, vocabulary, -2])

    def tokens(count, rare=0.2):
        ids = recurring[torch.randint(len(recurring), (count,))]
        return ids.where(torch.rand(count) >= rare, torch.randint(vocabulary, (count,))).tolist()

    logits = (3 * torch.randn(batch * nodes, vocabulary)).to(dtype)
    input_ids, prompts = [tokens(nodes) for _ in lengths], [int(torch.randint(n + 3, ())) for n in lengths]
    inputs = sequence_inputs(logits, input_ids, [tokens(length) for length in lengths], prompts)
    inputs["input_ids"][torch.rand(batch, nodes) < 0.15] = -1
    words = [tokens(rule % 3, 0) + tokens(1, 0.8) for rule in range(rules)]
    biases = torch.randn(rules).where((torch.rand(rules) < 0.95) | (torch.arange(rules) > 40), -torch.inf)
    untils = torch.randint(8, (rules,)).where(torch.rand(rules) < 0.3, ALWAYS)
    spans = [[request % 3 * rules // 4, rules - request % 2 * rules // 4] for request in range(batch)]
    return (
        inputs
        | rule_inputs(list(zip(words, biases.tolist(), untils.tolist(), strict=True)), spans)
        | {
            "ancestors": torch.rand(batch, nodes, nodes) < 0.7,
            "repetition_penalty": 0.5 + torch.rand(batch),
            "presence_penalty": torch.randn(batch),
            "frequency_penalty": 0.1 * torch.randn(batch),
            "no_repeat_ngram_size": (torch.arange(batch).int() + 3) % 5,
        }
    )
