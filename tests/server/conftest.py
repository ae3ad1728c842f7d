import pytest

from ortops.export import export_pretrained
from tests.support.decoders import build, byte_tokenizer


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama with room for answers that outlast any test. It is served as "tiny"."""
    folder, tokenizer = tmp_path_factory.mktemp("served") / "tiny", byte_tokenizer()
    model = build("llama", vocab_size=len(tokenizer), max_position_embeddings=2**17, num_hidden_layers=1)
    vars(model.generation_config).update(do_sample=True, temperature=0.7, top_k=20, eos_token_id=2)
    export_pretrained(model, folder, tokenizer=tokenizer, check=False, verbose=False)
    return folder
