"""Between `Generator` and the engine: a call becomes requests, and their tokens become its pieces."""
