"""Models that take images or audio, and a caller's own examples."""

import json

import numpy as np
import pytest
import torch
import transformers as hf

from ortops.export import export_pretrained
from ortops.export.pretrained.given_inputs import default_axes
from ortops.export.pretrained.processor import Processor, image_size_for
from tests.support.harness import on_gpu, open_session
from tests.support.models import ONE_LAYER, build
from tests.support.sentence_models import write_json

TEXT = ONE_LAYER | {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 98}
VISION = ONE_LAYER | {"image_size": 16, "patch_size": 8}
BOTH = {"text_config": TEXT, "vision_config": VISION}
AUDIO = ONE_LAYER | {"conv_dim": [8, 8], "conv_kernel": [10, 3], "conv_stride": [5, 2]}
AUDIO |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
MASKED = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
MODELS = {
    "clip": (hf.CLIPModel, BOTH, "input_ids pixel_values attention_mask"),
    "siglip": (hf.SiglipModel, BOTH, "input_ids pixel_values attention_mask"),
    "clip_text": (hf.CLIPTextModelWithProjection, TEXT, "input_ids attention_mask"),
    "clip_vision": (hf.CLIPVisionModelWithProjection, VISION, "pixel_values"),
    "wav2vec2": (hf.Wav2Vec2ForCTC, AUDIO, "input_values"),
    "wav2vec2_masked": (hf.Wav2Vec2Model, AUDIO | MASKED, "input_values attention_mask"),
}
QUICK = {"check": False, "verbose": False}


def made(kind, settings):
    return kind(kind.config_class(**settings)).eval().requires_grad_(False)


def assert_same(folder, model, inputs, device="cpu", dtype=torch.float32):
    fed = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    actual, expected = open_session(folder, device).run(None, fed)[0], model(**inputs)[0]
    assert actual.shape == expected.shape
    assert (actual - expected).norm() / expected.norm() < (2e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("setting", ["cpu-float32", on_gpu("cuda-float16")])
def test_texts_images_and_audio_of_other_sizes(tmp_path, name, setting):
    device, dtype = setting.split("-")
    kind, settings, names = MODELS[name]
    model = made(kind, settings)
    assert export_pretrained(model, tmp_path, dtype, verbose=False).fused["Attention"]
    length = 1234 if "input_values" in names else 11
    ends = torch.tensor([[length], [length // 2], [length // 3], [length]])
    mask = (torch.arange(length) < ends).long()
    known = {
        "input_ids": (torch.randint(2, 98, mask.shape) * mask).scatter(1, ends - 1, 98),
        "attention_mask": mask,
        "pixel_values": torch.randn(7, 3, 16, 16),
        "input_values": torch.randn(4, length),
    }
    assert_same(tmp_path, model, {x: known[x] for x in names.split()}, device, getattr(torch, dtype))


def test_a_wav2vec2_checkpoint_keeps_its_processor_and_may_lack_its_training_weight(tmp_path):
    source, model = tmp_path / "source", made(hf.Wav2Vec2ForCTC, AUDIO | MASKED)
    weights = {name: x for name, x in model.state_dict().items() if "masked_spec_embed" not in name}
    model.save_pretrained(source, state_dict=weights)
    write_json(tmp_path / "vocab.json", {"<pad>": 0, "<s>": 1, "</s>": 2, "<unk>": 3, "|": 4, "A": 5})
    extractor = hf.Wav2Vec2FeatureExtractor(return_attention_mask=False)
    hf.Wav2Vec2Processor(extractor, hf.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json")).save_pretrained(source)
    export_pretrained(source, tmp_path / "out", **QUICK)
    processor = hf.Wav2Vec2Processor.from_pretrained(tmp_path / "out")
    inputs = processor(torch.randn(2011).numpy(), sampling_rate=16000, return_tensors="pt")
    assert_same(tmp_path / "out", model, dict(inputs))
    assert processor.decode([5, 4, 5]) == "A A"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 200}}, (224, 200)),
        ({"size": 256, "crop_size": 224, "do_center_crop": False}, (256, 256)),
        ({"size": {"height": 384, "width": 128}}, (384, 128)),
        ({"size": {"shortest_edge": 224}, "crop_pct": 0.875}, (224, 224)),
        ({"size": {"shortest_edge": 800, "longest_edge": 1333}}, None),
        ({"size": 800, "max_size": 1333}, None),
        ({"size": 224, "do_resize": False}, None),
    ],
    ids=str,
)
def test_the_size_that_a_processor_gives(settings, expected):
    assert Processor({"preprocessor_config.json": settings}).image_size() == expected
    assert Processor({"processor_config.json": {"image_processor": settings}}).image_size() == expected


@pytest.mark.parametrize("setting", ["cpu-float32", on_gpu("cuda-float16")])
def test_an_image_model_takes_its_processors_size_and_keeps_its_file(tmp_path, setting):
    device, dtype = setting.split("-")
    model, settings = made(hf.Dinov2Model, VISION | {"image_size": 40}), {"crop_size": 24, "size": 32}
    model.save_pretrained(tmp_path / "source")
    write_json(tmp_path / "source" / "preprocessor_config.json", settings)
    export_pretrained(tmp_path / "source", tmp_path / "out", dtype, verbose=False)
    assert json.loads((tmp_path / "out" / "preprocessor_config.json").read_text()) == settings
    assert_same(
        tmp_path / "out", model, {"pixel_values": torch.randn(4, 3, 24, 24)}, device, getattr(torch, dtype)
    )

    size, (left,) = image_size_for(build("vit", layers=1), Processor({"preprocessor_config.json": settings}))
    assert size is None and "does not run on its size of [24, 24]" in left.reason


def test_example_inputs_export_any_other_model(tmp_path):
    model = made(hf.LayoutLMForTokenClassification, ONE_LAYER | {"vocab_size": 99})
    example = {"bbox": np.tile([1, 2, 30, 40], (1, 5, 1)), "input_ids": [[3, 4, 5, 6, 7]], "labels": None}
    export_pretrained(model, tmp_path, example_inputs=example, verbose=False)
    boxes = torch.randint(50, (3, 9, 4)).sort().values
    assert_same(tmp_path, model, {"input_ids": torch.randint(99, (3, 9)), "bbox": boxes})


def test_dynamic_shapes_replace_the_default_axes_and_examples_calibrate(tmp_path):
    model = build("vit", layers=1)
    examples = [
        {"pixel_values": torch.randn(2, 3, 16, 16), "interpolate_pos_encoding": False} for _ in range(3)
    ]
    fixed = {"pixel_values": None}
    report = export_pretrained(
        model, tmp_path, None, "int8", example_inputs=examples, dynamic_shapes=fixed, **QUICK
    )
    assert any("QuantLinear" in kind for kind in report.fused)
    assert [x.shape for x in open_session(tmp_path, "cpu").get_inputs()] == [[2, 3, 16, 16]]


def test_the_default_axes():
    def example(batch, length, side):
        shapes = {"input_ids": (batch, length), "decoder_input_ids": (batch, length), "x": (batch, length, 4)}
        shapes |= {"pixel_values": (5, 3, side, 16)}
        return {name: torch.zeros(shape) for name, shape in shapes.items()} | {"flag": True}

    assert default_axes(build("t5", layers=1), [example(2, 3, 16), example(4, 6, 32)]) == {
        "input_ids": {0: "batch", 1: "sequence"},
        "decoder_input_ids": {0: "batch", 1: "decoder_sequence"},
        "x": {0: "batch", 1: "sequence"},
        "pixel_values": {0: "pixel_values_batch", 2: "pixel_values_2"},
        "flag": None,
    }


IDS = {"input_ids": [[1, 2]]}


@pytest.mark.parametrize(
    ("family", "options", "error", "message"),
    [
        ("bert", {"example_inputs": torch.ones(2, 2)}, TypeError, "example_inputs is not a mapping"),
        ("bert", {"example_inputs": IDS | {"mask": [[1, 1]]}}, ValueError, "has 'mask', and BertModel takes"),
        ("bert", {"example_inputs": {"input_ids": [[1], [1, 2]]}}, ValueError, "input_ids .* pad its rows"),
        ("bert", {"example_inputs": [IDS, IDS | {"position_ids": [[0, 1]]}]}, ValueError, "the same names"),
        ("bert", {"dynamic_shapes": {"ids": {0: "b"}}}, ValueError, "dynamic_shapes has 'ids'"),
        ("bert", {"dynamic_shapes": ({0: "b"},)}, TypeError, "dynamic_shapes is a tuple"),
        ("llama", {"example_inputs": IDS}, ValueError, "this model generates.*cache=False"),
    ],
)
def test_wrong_examples(tmp_path, family, options, error, message):
    with pytest.raises(error, match=message):
        export_pretrained(build(family, layers=1), tmp_path / "out", **QUICK, **options)
    assert not list(tmp_path.iterdir())
