"""`ortops optimize`."""

from argparse import Namespace

from ortops.cli.arrays import read_arrays
from ortops.optimizer import optimize


def main(arguments: Namespace) -> None:
    optimize(
        arguments.source,
        arguments.destination,
        [read_arrays(str(file)) for file in arguments.example],
        dtype=arguments.dtype,
        tf32=arguments.tf32,
        pack_tokens=arguments.pack_tokens,
        external_data=arguments.external_data or None,
        tolerance=arguments.tolerance,
    )
