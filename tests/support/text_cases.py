"""Small tokenizers of each common kind, chat templates for them, and what a generator makes of prompts."""

import string

import tokenizers
import transformers as hf
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from ortops.formats.generation import Settings
from ortops.frontend.options import Options
from ortops.frontend.prompts import PromptReader
from ortops.frontend.text import Text
from tests.support import hub

SPECIAL = ["<unk>", "<s>", "</s>", "<|open|>", "<|done|>", "[CALL]"]
TAGS = ["<result>", "</result>", "<think>", "</think>"]  # added, and not special
WORDS = ["▁we", "▁saw", "▁the", "▁.", "▁'", "▁n", "▁'s", "▁,"]
LETTERS = ["▁", *string.ascii_letters, *string.digits, *string.punctuation, "\n"]

TEMPLATE = """{{ bos_token }}
{%- if tools %}<|open|>tools {{ tools | tojson(indent=1) }} {{ tools[0] | string }}<|done|>{% endif %}
{%- for text in documents or [] %}<|open|>{{ text | tojson(true) }}<|done|>{% endfor %}
{%- for m in messages %}
    {%- if m.role == "narrator" %}{{ raise_exception("no narrators") }}{% endif %}
    {{- "<|" + "open|>" + m.role }}{% if m.name is defined %} {{ m.name }}{% endif %}{{ "\n" }}
    {%- if m.role == "tool" %}<result>{{ m.content | tojson }}</result>
    {%- elif m.role == "assistant" %}
        {%- generation %}{{ (m.content | default("-")).split("</think>")[-1] }}{% endgeneration %}
        {%- if "tool_calls" in m %}[CALL]{{ m.tool_calls | tojson }}{% endif %}
    {%- elif m.content is string %}{{ m.content | replace("/quiet", "") | trim }}
    {%- else %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}
    {%- endif %}<|done|>
{% endfor %}
{%- if add_generation_prompt %}<|open|>assistant{% if think | default(true) %}<think>{% endif %}{% endif %}"""


def _vocabulary(*pieces):
    return {piece: id for id, piece in enumerate([*SPECIAL, *pieces])}


def _byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [("Ġ", "w"), ("Ġw", "e"), (">", "Ċ"), ("a", "â"), ("¬", "â")]  # two end inside a character
    core = tokenizers.Tokenizer(models.BPE(_vocabulary(*alphabet, *map("".join, merges)), merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return core, {}


def _sentencepiece():
    merges = [("▁", letter) for letter in string.ascii_letters]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *LETTERS[:-1], *map("".join, merges)]
    core = tokenizers.Tokenizer(
        models.BPE(_vocabulary(*pieces), merges, unk_token="<unk>", byte_fallback=True)
    )
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return core, {}


def _unigram():
    core = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in _vocabulary(*LETTERS, *WORDS)], 0))
    core.normalizer, core.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    core.decoder = decoders.Metaspace()
    return core, {"clean_up_tokenization_spaces": True}


KINDS = {"byte_level": _byte_level, "sentencepiece": _sentencepiece, "unigram": _unigram}


def tokenizer_of(kind, template=TEMPLATE):
    core, settings = KINDS[kind]()
    core.add_special_tokens(SPECIAL)
    core.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in TAGS])
    names = dict(zip(("unk_token", "bos_token", "eos_token"), SPECIAL, strict=False))
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **names, **settings)


def hub_tokenizer(name):
    with hub.downloading(name):
        return hf.AutoTokenizer.from_pretrained(name)


class Frontend:
    """A generator's text without its model."""

    def __init__(self, tokenizer, folder, max_length=None):
        tokenizer.save_pretrained(folder)
        self.tokenizer, self.text = tokenizer, Text(folder)
        settings = Settings(len(tokenizer), max_length, [], 1, 0, [], [], [])
        self._reader = PromptReader(folder, settings, self.text, None, max_length)

    def ids(self, prompt, **options):
        return self._reader.read([prompt], Options(**options)).prompts[0]
