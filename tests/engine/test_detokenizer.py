"""From new tokens to text, against transformers."""

import random

import pytest

from ortops.frontend.completion import Completion
from ortops.frontend.detokenizer import Detokenizer
from tests.support.text_cases import KINDS, SPECIAL, Frontend, hub_tokenizer, tokenizer_of

TEXT = "we saw  the €€ a€ 😀😀\n\n漢字 , do n't ' s it 's . n ' t <think> a"
DONE = SPECIAL.index("<|done|>")


@pytest.fixture(scope="module")
def frontends(tmp_path_factory):
    return {kind: Frontend(tokenizer_of(kind), tmp_path_factory.mktemp(kind)) for kind in KINDS}


def pieces_of(frontend, ids, before=(), stops=(), decode=None):
    text = frontend.text
    options = {"cleans_spaces": text.cleans_spaces, "stop_tokens": text.special_tokens_in(stops)}
    options["known"] = None if decode else text.token_texts
    row = Completion(0, 1, {"length": len(ids)}, (), stops, decode or text.decode, before=before, **options)
    row.add(*ids)
    return list(row.pieces())


def text_of(*arguments, **options):
    return "".join(piece.text for piece in pieces_of(*arguments, **options))


def check_decoding(frontend, pool):
    def decoded(ids):
        return frontend.tokenizer.decode(ids, skip_special_tokens=True)

    draw = random.Random(0)
    usual = frontend.tokenizer(TEXT).input_ids
    for ids in [
        usual,
        *(draw.choices(pool + usual * (round % 9), k=40) for round in range(200 if pool else 0)),
    ]:
        assert text_of(frontend, ids) == decoded(ids)
    for cut in range(1, len(usual)):
        start = decoded(usual[:cut])
        if decoded(usual).startswith(start) and not (frontend.text.cleans_spaces and start.endswith(" ")):
            assert start + text_of(frontend, usual[cut:], usual[:cut]) == decoded(usual)


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_add_up_to_transformers_text(frontends, kind):
    frontend = frontends[kind]
    check_decoding(frontend, [] if kind == "sentencepiece" else list(range(len(frontend.tokenizer) + 2)))


@pytest.mark.parametrize("stops", [(), ["we saw it"]])
@pytest.mark.parametrize("kind", KINDS)
def test_an_offset_counts_the_text_before_its_token(frontends, kind, stops):
    text, tokenizer = frontends[kind].text, frontends[kind].tokenizer
    ids = tokenizer("we saw the € a", add_special_tokens=False).input_ids
    ids.insert(1, DONE)
    row = Completion(0, 1, {"length": len(ids)}, (), stops, text.decode, cleans_spaces=text.cleans_spaces)
    row.add(*ids)
    before = [text.decode(ids[:count]).rstrip("\N{REPLACEMENT CHARACTER}") for count in range(len(ids))]
    assert [row.offset for _ in row.pieces()] == [*map(len, before)]


@pytest.mark.parametrize("kind", KINDS)
def test_known_tokens_change_no_piece_and_are_not_decoded_again(frontends, kind):
    frontend, draw = frontends[kind], random.Random(0)
    usual = frontend.tokenizer(TEXT).input_ids
    for round in range(300):
        ids = draw.choices([*range(len(frontend.tokenizer)), *usual * (round % 9)], k=40)
        before, ids = ids[: round % 4], ids[4:]
        assert pieces_of(frontend, ids, before) == pieces_of(
            frontend, ids, before, decode=frontend.text.decode
        )
    detokenizer = Detokenizer(frontend.text.decode, usual, known=frontend.text.token_texts)
    detokenizer._decode = None
    assert "".join(map(detokenizer.add, frontend.tokenizer.convert_tokens_to_ids(list("saw")))) == "saw"


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_the_tokens_bytes_add_up_to_their_text(frontends, kind):
    frontend = frontends[kind]
    spellings = frontend.text.token_bytes(len(frontend.tokenizer) + 1)
    ids = frontend.tokenizer("€ 😀\n\t\xad漢字 a<|done|>", add_special_tokens=False).input_ids
    assert b"".join(spellings[id] for id in ids).decode().lstrip() == "€ 😀\n\t\xad漢字 a<|done|>"
    assert spellings[-1] == b""


def test_an_invalid_byte_token_spoils_no_character_before_it(frontends):
    frontend = frontends["sentencepiece"]
    ids = frontend.tokenizer.convert_tokens_to_ids(["<0xE2>", "<0x82>", "<0xAC>", "<0x99>", "▁a", "<0xE2>"])
    assert text_of(frontend, ids) == "€\ufffd a\ufffd"
    assert text_of(frontend, ids[:3] + ids[5:]) == "€\ufffd"


def test_a_prompt_may_end_in_special_tokens(frontends):
    frontend = frontends["sentencepiece"]
    before, ids = frontend.ids("we saw" + "</s>" * 9), frontend.tokenizer.convert_tokens_to_ids(["<s>", "▁a"])
    assert text_of(frontend, ids, before) == " a"


@pytest.mark.parametrize("kind", KINDS)
def test_stop_strings_may_spell_special_tokens(frontends, kind):
    frontend = frontends[kind]
    a, b, c = frontend.tokenizer.convert_tokens_to_ids(list("abc"))
    ids = [a, DONE, b, 2, c, DONE, c, a]

    def result(*stops):
        pieces = pieces_of(frontend, ids, stops=stops)
        return "".join(piece.text for piece in pieces), len(pieces), pieces[-1].end

    assert result("<|done|>") == ("a", 2, "stop")
    assert result("<|done|>c", "</s>a") == ("abc", 7, "stop")
    assert result("b</s>") == ("a", 4, "stop")
    assert result("done", "<|done|>a") == ("abcca", 8, "length")
    assert result("ab") == ("", 3, "stop")
    spelt = [a, *frontend.tokenizer.convert_tokens_to_ids(list("<|done|>")), b]
    assert text_of(frontend, spelt, stops=["<|done|>"]) == "a"


@pytest.mark.parametrize(
    ("kind", "run"),
    [
        ("byte_level", ["<|done|>"]),
        ("byte_level", ["ÿ"]),
        ("byte_level", ["â", "</s>"]),
        ("byte_level", ["Ĥ", "¬â"]),  # each token ends inside a character
        ("sentencepiece", ["<0x99>"]),
        ("sentencepiece", ["<0xEF>", "<0xBF>", "<0xBD>", "a"]),
        ("unigram", ["▁"]),
        ("unigram", ["▁n"]),
    ],
)
def test_a_long_run_takes_linear_time(frontends, kind, run):
    frontend, sizes = frontends[kind], []
    ids = frontend.tokenizer.convert_tokens_to_ids(["a", *run * 1000, "b"])

    def decode(window):
        sizes.append(len(window))
        return frontend.text.decode(window)

    assert text_of(frontend, ids, decode=decode) == frontend.tokenizer.decode(ids, skip_special_tokens=True)
    assert sum(sizes) < 20 * len(ids)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
        "google-t5/t5-small",
        "FacebookAI/xlm-roberta-base",
        "openai/whisper-tiny",
    ],
)
def test_real_tokenizers(tmp_path, name):
    tokenizer = hub_tokenizer(name)
    frontend, size = Frontend(tokenizer, tmp_path), tokenizer.vocab_size
    check_decoding(frontend, [*range(300), *range(300, size, size // 200), *tokenizer.all_special_ids])
    ids = [*tokenizer("we<|0.02|> saw").input_ids, len(tokenizer) - 1]  # Whisper's timestamps
    assert text_of(frontend, ids) == tokenizer.decode(ids, skip_special_tokens=True)
