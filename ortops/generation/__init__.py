"""The generation loop's parts, on token ids: the KV cache, steps, sampling and speculative decoding."""
