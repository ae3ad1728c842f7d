"""For torchrun: python -m tests.support.ranks MODULE ARGUMENT ..."""

import gc
import sys

from tests.support.ranks import run_script

gc.disable()  # imports and traces make millions of objects, and the process is short
run_script(sys.argv.pop(1))
