"""Times vLLM on the mix, with random weights: python benchmarks/vllm_peer.py FOLDER

FOLDER has a config.json, and mix.json with a warm-up pass and a timed one. Prints the latter's seconds.
It imports nothing of ours, so it can run in an environment of its own.
"""

import json
import sys
import time
from pathlib import Path


def main(folder: str) -> None:
    from vllm import LLM, SamplingParams

    passes = json.loads(Path(folder, "mix.json").read_text())
    batch = len(passes[0]["prompts"])
    engine = LLM(
        model=folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype="float16",
        enable_prefix_caching=False,  # no two prompts share a prefix
        max_model_len=4096,
        max_num_seqs=batch,
        compilation_config={"max_cudagraph_capture_size": batch},
    )
    for work in passes:
        prompts = [{"prompt_token_ids": ids} for ids in work["prompts"]]
        limits = [
            SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, detokenize=False)
            for n in work["counts"]
        ]
        start = time.perf_counter()
        answers = engine.generate(prompts, limits, use_tqdm=False)
        seconds = time.perf_counter() - start
        assert [len(answer.outputs[0].token_ids) for answer in answers] == work["counts"]
    print(f"seconds: {seconds}")


if __name__ == "__main__":
    main(sys.argv[1])
