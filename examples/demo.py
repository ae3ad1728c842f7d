"""Exports a sentence encoder onto ortops, runs it, and compares it with eager torch and a plain export."""

import argparse
import functools
import statistics
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any

import torch
import transformers

import ortops
from ortops.export import export_pretrained
from ortops.runtime import environment

SENTENCES = [
    "The train to the coast leaves at half past seven.",
    "Our railway service to the seaside departs at 7:30.",
    "A kernel that reads its input once is bound by memory bandwidth.",
    "She planted tomatoes and basil along the south wall.",
    "Interest rates rose for the third time this year, and mortgage applications fell to a ten-year low.",
    "Good night.",
    "The museum is closed on Mondays, but its garden stays open until dusk.",
    "Add the eggs one at a time, then fold in the flour.",
]


def load(name: str) -> tuple[Any, dict[str, torch.Tensor]]:
    """The model, and the sentences as its inputs."""
    try:
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return model.eval(), dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))
    except OSError:
        print(
            f"{name} cannot be downloaded, so this is a built-in model of MiniLM's size, with random weights."
        )
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    as_bytes = [torch.tensor(list(sentence.encode())) for sentence in SENTENCES]
    ids = torch.nn.utils.rnn.pad_sequence(as_bytes, batch_first=True)
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long(), "token_type_ids": torch.zeros_like(ids)}
    return transformers.BertModel(transformers.BertConfig(vocab_size=256, **sizes)).eval(), inputs


def milliseconds(sessions: list[ortops.InferenceSession], feed: dict[str, Any]) -> list[float]:
    """Medians of 50 runs. The sessions take turns, so that a busy machine slows them alike."""
    times: list[list[float]] = [[] for _ in sessions]
    for _ in range(5):
        for session, recorded in zip(sessions, times, strict=True):
            time.sleep(0.1)  # until the other session's threads stop spinning
            recorded += timeit.repeat(functools.partial(session.run, None, feed), number=1, repeat=13)[3:]
    return [statistics.median(recorded) * 1e3 for recorded in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub name or a folder"
    )
    transformers.logging.set_verbosity_error()
    model, inputs = load(parser.parse_args().model)
    feed = {name: tensor.numpy() for name, tensor in inputs.items()}
    problems = environment.cuda_problems()
    provider, dtype = (environment.CPU, "fp32") if problems else (environment.CUDA, "fp16")
    print(
        f"Running in fp32 on the CPU, as {problems[0]}."
        if problems
        else f"Running in fp16 on the {environment.platform().gpus[0].name}."
    )

    # Only real tokens are read below, so an encoder that can may leave its padding out.
    packed = model.config.model_type in ("bert", "roberta", "distilbert")
    with tempfile.TemporaryDirectory() as scratch:
        ours, plain = Path(scratch, "ortops"), Path(scratch, "plain")
        print(f"\nExporting onto ortops, {'packed' if packed else 'unpacked'}:", flush=True)
        export_pretrained(model, ours, dtype, pack_tokens=packed)
        print("\nExporting with standard ops only:", flush=True)
        export_pretrained(model, plain, dtype, fused=False)

        session = ortops.InferenceSession(ours, [provider])
        print("\nWhere the nodes ran:")
        for name, counts in session.placement().items():
            fused = [f"{count} {op}" for op, count in counts.items() if op.startswith("ai.ortops")]
            standard = sum(count for op, count in counts.items() if not op.startswith("ai.ortops"))
            print(f"  {name}: {', '.join([*fused, f'{standard} standard nodes'])}")

        tokens = inputs["attention_mask"].bool()
        actual = torch.from_numpy(session.run(["last_hidden_state"], feed)[0]).float()[tokens]
        with torch.no_grad():
            expected = model(**inputs).last_hidden_state[tokens]
        print(f"\nAgainst eager torch in fp32, over {len(expected)} tokens of {len(SENTENCES)} sentences:")
        print(f"  largest error {(actual - expected).abs().max():.1e}")
        print(f"  lowest cosine {torch.cosine_similarity(actual.double(), expected.double()).min():.7f}")

        print(f"\nTime for the batch {list(tokens.shape)}, median of 50 runs:")
        for graph in [False] if problems else [False, True]:
            both = [ortops.InferenceSession(path, [provider], cuda_graph=graph) for path in (ours, plain)]
            fast, slow = milliseconds(both, feed)
            print(
                f"  ortops {fast:.3f} ms, plain export {slow:.3f} ms: {slow / fast:.2f}x the speed"
                + ", both as CUDA graphs" * graph
            )


if __name__ == "__main__":
    main()
