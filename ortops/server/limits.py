"""The server's limits. docs/serving.md states them."""

MOST_JSON_BYTES = 8 << 20
MOST_UPLOAD_BYTES = 26 << 20  # OpenAI's 25 MB of audio, and the form around it
MOST_OPEN_BYTES = 256 << 20  # of all bodies whose requests are open
MOST_HEADER_BYTES = 64 << 10
LEAST_BYTES_A_SECOND = 16 << 10  # of a body, after the client timeout

MOST_CHOICES = 128  # prompts times n
MOST_TEXTS = 2048  # to embed or rerank
MOST_MESSAGES = 4096
MOST_TOOLS = 128
MOST_STOPS, MOST_STOP_CHARACTERS = 16, 256
MOST_BIASES = 1024
MOST_TOP_LOGPROBS = 20
MOST_AUDIO_SECONDS = 4 * 3600
