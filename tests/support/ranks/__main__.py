"""For torchrun: python -m tests.support.ranks MODULE ARGUMENT ..."""

import sys

from tests.support.ranks import run_script

run_script(sys.argv.pop(1))
