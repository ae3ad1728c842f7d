"""Loads a Hugging Face model, and refuses by name whatever changes its result and would not be exported."""
