"""The example, with this package's NCCL settings."""

import runpy

runpy.run_path("examples/sharded_block.py", run_name="__main__")
