"""Prints the tokens that a sharded folder gives: DEVICE FOLDER PROMPTS."""

import asyncio
import json
import sys

import pytest

import ortops
from ortops.cli.devices import providers_for

device, folder, prompts = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
generator = ortops.Generator(folder, providers_for(device))  # which connects the mesh, and is left open
found = {
    "greedy": generator.generate(prompts, 24),
    "seeded": generator.generate(prompts, 24, 1.0, seed=5),
    "unseeded": generator.generate(prompts, 24, 1.0),
}


async def worker(first):
    answers = []
    for turn in range(first, first + 4):
        pieces = generator.astream([prompts[0][: 1 + turn]], 2 + turn % 5, eos_token_ids=[])
        answers.append([piece.token async for piece in pieces])
    return answers


async def workers():
    return await asyncio.gather(*map(worker, (0, 4, 8)))


lone = [generator.generate([prompts[0][: 1 + n]], 2 + n % 5, eos_token_ids=[])[0] for n in range(12)]
assert [answer for answers in asyncio.run(workers()) for answer in answers] == lone

next(generator.stream(prompts, 100, eos_token_ids=[]))
generator.close()
assert not any(pool.references for pool in generator._engine.core.scheduler.tables.pools)
with pytest.raises(ValueError, match="the ranks made different calls"):
    generator.generate([[3 + ortops.Mesh.connected.rank]], 4)
assert generator.generate(prompts, 24) == found["greedy"]
sys.stdout.write(json.dumps(found) + "\n")
