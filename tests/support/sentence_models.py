"""sentence-transformers checkpoints, and their results in eager torch, one text at a time."""

import json
import string

import safetensors.torch
import torch
import transformers as hf

from tests.support.models import ONE_LAYER

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", ":", *string.ascii_lowercase]
WORDS += [f"##{letter}" for letter in string.ascii_lowercase]


def letter_tokenizer(**options):
    """A token for each small letter, so that a capital shows whether a text was put in lower case."""
    return hf.BertTokenizer(vocab={word: id for id, word in enumerate(WORDS)}, do_lower_case=False, **options)


def tiny_bert(kind=hf.BertModel, **options):
    settings = ONE_LAYER | {"vocab_size": len(WORDS), "initializer_range": 0.2} | options
    return kind(kind.config_class(**settings)).eval().requires_grad_(False)


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def declare(folder, *modules, own=None, whole=None):
    """Each module is a kind, a config, and perhaps tensors. The other two are the files of settings."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, config, *tensors in modules:
        path = f"{len(listed)}_{kind}"
        listed.append({"path": path, "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            write_json(folder / path / "config.json", config)
        if tensors:
            safetensors.torch.save_file(tensors[0], folder / path / "model.safetensors")
    write_json(folder / "modules.json", listed)
    write_json(folder / "sentence_bert_config.json", own or {})
    write_json(folder / "config_sentence_transformers.json", whole or {})
    return folder


def checkpoint(folder, model, *modules, **settings):
    model.save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)
    return declare(folder, *modules, **settings)


MEAN, NORMALIZE = ("Pooling", {"pooling_mode": "mean"}), ("Normalize", None)


def pooled(mode, hidden, mask):
    """Of one row: [S,C] and [S]."""
    places = mask.nonzero()[:, 0]
    tokens, ranks = hidden[places], (places - places[0] + 1)[:, None]
    return {
        "cls": tokens[0],
        "lasttoken": tokens[-1],
        "max": tokens.max(0).values,
        "mean": tokens.mean(0),
        "mean_sqrt_len_tokens": tokens.sum(0) / len(tokens) ** 0.5,
        "weightedmean": (tokens * ranks).sum(0) / ranks.sum(),
    }[mode]


def eager_outputs(model, tokenizer, items, max_length):
    """The model's first output for each text or pair, without any padding."""
    for item in items:
        inputs = tokenizer([item], truncation=True, max_length=max_length, return_tensors="pt")
        yield model(**inputs)[0][0]


def eager_embeddings(model, tokenizer, texts, max_length):
    """With MEAN and NORMALIZE."""
    means = torch.stack([hidden.mean(0) for hidden in eager_outputs(model, tokenizer, texts, max_length)])
    return torch.nn.functional.normalize(means).numpy()


def eager_logits(model, tokenizer, items, max_length):
    return torch.stack(list(eager_outputs(model, tokenizer, items, max_length))).numpy()
