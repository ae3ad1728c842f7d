"""Prints what is kept of a stored, sharded folder: DEVICE FOLDER."""

import json
import sys

import ortops
from ortops.cli.devices import providers_for
from tests.support.released import generated

found = generated(ortops.Generator(sys.argv[2], providers_for(sys.argv[1])), long_prompt=True)
sys.stdout.write(json.dumps({name: [x.dtype.name, x.tolist()] for name, x in found.items()}) + "\n")
