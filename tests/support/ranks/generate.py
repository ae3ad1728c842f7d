"""Prints the tokens that a sharded folder gives: DEVICE FOLDER PROMPTS."""

import json
import sys

import ortops
from ortops.cli.devices import providers_for

device, folder, prompts = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
generator = ortops.Generator(folder, providers_for(device))  # which connects the mesh, and is left open
found = {
    "greedy": generator.generate(prompts, 24),
    "seeded": generator.generate(prompts, 24, 1.0, seed=5),
    "unseeded": generator.generate(prompts, 24, 1.0),
}
sys.stdout.write(json.dumps(found) + "\n")
