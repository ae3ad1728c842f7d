"""`ortops export`."""

from argparse import Namespace

from ortops.progress import step


def main(arguments: Namespace) -> None:
    try:
        with step("importing torch and transformers"):
            import transformers  # noqa: F401 (its absence is found before any work)

            from ortops.export import export_pretrained
    except ModuleNotFoundError as error:
        raise RuntimeError(f"exporting needs {error.name}: install ortops with its [export] extra") from error
    export_pretrained(
        arguments.model,
        arguments.folder,
        arguments.dtype,
        arguments.quantize,
        fused=not arguments.no_fuse,
        check=not arguments.no_check,
        pack_tokens=False if arguments.no_pack else arguments.pack_tokens or None,
        cache=False if arguments.no_cache else None,
        tp=arguments.tp,
        calibration=arguments.calibration,
        alpha=arguments.alpha,
        static_scales=arguments.static_scales,
        keep=arguments.keep,
        group_size=arguments.group_size,
        draft=arguments.draft,
        max_length=arguments.max_length,
        adapter=arguments.adapter,
    )
