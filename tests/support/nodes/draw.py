"""The random choices of one example."""

import ml_dtypes
import numpy as np

FLOATS = [np.dtype(kind) for kind in (np.float32, np.float16, ml_dtypes.bfloat16)]
EIGHT_BITS = [np.dtype(np.int8), np.dtype(ml_dtypes.float8_e4m3fn)]


class Draw:
    def __init__(self, seed, small):
        self.rng, self.seed, self.small = np.random.default_rng(seed), seed, small
        self.dtype = FLOATS[seed % len(FLOATS)]

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def size(self, *options):
        """A small example takes one of the first two."""
        return self.pick(*(options[:2] if self.small else options))

    def flip(self, chance=0.5):
        return bool(self.rng.random() < chance)

    def maybe(self, value, chance=0.5):
        return value if self.flip(chance) else None

    def floats(self, *shape, dtype=None, scale=1.0):
        return np.array(self.rng.standard_normal(shape, np.float32) * np.float32(scale), dtype or self.dtype)

    def factors(self, *shape, low=0.5, high=1.5):
        return np.array(self.rng.uniform(low, high, shape), np.float32)

    def ints(self, low, high, *shape, dtype=np.int32):
        """From `low` to `high`, with both."""
        return np.array(self.rng.integers(low, high + 1, shape), dtype)

    def mask(self, *shape):
        return np.array(self.rng.random(shape) < 0.7)

    def quantised(self, dtype, *shape):
        return (
            self.ints(-127, 127, *shape, dtype=dtype)
            if dtype == np.int8
            else self.floats(*shape, dtype=dtype, scale=64)
        )

    def broadcast_of(self, *shape):
        return [size if self.flip(0.6) else 1 for size in shape]

    def row_count(self, rows):
        return self.maybe(self.ints(0, rows, 1), 0.25)
