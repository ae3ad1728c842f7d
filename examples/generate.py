"""Exports a small chat model onto ortops, and streams its answer to a question."""

import argparse
import sys
import tempfile

import transformers

import ortops
from ortops.export import export_pretrained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    try:
        transformers.AutoConfig.from_pretrained(arguments.model)
    except OSError:
        return print(f"\n{arguments.model} cannot be downloaded, so no text is generated.", file=sys.stderr)

    with tempfile.TemporaryDirectory() as folder:
        print(f"\nExporting {arguments.model}:", flush=True)
        export_pretrained(arguments.model, folder)
        generator = ortops.Generator(folder)
        print(f"\n> {arguments.question}")
        for piece in generator.stream(
            arguments.question, max_new_tokens=96, chat=generator.has_chat_template
        ):
            print(piece.text, end="", flush=True)
        speed = generator.statistics
        print(
            f"\n\n{speed.tokens_per_second:.0f} tokens/s, which reads {speed.bytes_per_second / 1e9:.0f} GB/s"
        )


if __name__ == "__main__":
    main()
