import pytest
import torch

from ortops.export import functional, reference
from tests.support.gradient_cases import gradients_of
from tests.support.harness import each_device, each_float, unaligned
from tests.support.rope_cases import rope_inputs

F32 = torch.float32
# The optional inputs, their dtypes, and the options.
FORMS = {
    "rotation": ("tables", {}, {}),
    "norm": ("q_weight k_weight", {}, {"eps": 0.1, "zero_centered": True}),
    "both": ("tables q_weight k_weight", {"table_dtype": F32}, {}),
    "q alone": ("tables q_weight q_bias", {}, {"norm": "layer", "interleaved": True}),
    "k alone": ("tables k_weight k_bias", {"weight_dtype": F32}, {"norm": "layer"}),
}


def gradients(ops, inputs, dy, **options):
    tables = {name: inputs[name] for name in ("cos", "sin") if name in inputs}
    return gradients_of(
        ops.qk_norm_rope, {n: inputs[n] for n in inputs.keys() - tables}, [dy], **tables, **options
    )


def check(inputs, **options):
    dy = torch.randn_like(inputs["x"])
    found = gradients(functional, inputs, dy, **options)
    wanted = gradients(reference, {name: x.double() for name, x in inputs.items()}, dy, **options)
    terms = dy.numel() // options["head_size"]
    for name, actual in found.items():
        assert actual.dtype == inputs[name].dtype
        tolerances = {
            "rtol": torch.finfo(actual.dtype).eps / 2 + 1e-6,
            "atol": 8e-6 * (1 if name == "x" else terms**0.5),
        }
        torch.testing.assert_close(actual.double(), wanted[name], **tolerances)
    torch.testing.assert_close(gradients(functional, inputs, dy, **options), found, rtol=0, atol=0)


@each_device
@each_float
@pytest.mark.parametrize("form", FORMS)
def test_forms(device, dtype, form):
    names, dtypes, options = FORMS[form]
    shapes = [((2, 7), 64, 64, 32), ((3, 5), 24, 10, 10), ((1, 9), 256, 32, 32), ((2, 0), 8, 8, 4)]
    for tokens, size, rotated, width in [*shapes, ((3, 1500 if device == "cuda" else 50), 80, 80, 80)]:
        inputs = rope_inputs(tokens, 7, size, dtype, names, table=(*tokens[size == 64 :], width), **dtypes)
        heads = {"head_size": size, "num_heads": 3, "num_kv_heads": 2, "rotary_dim": rotated}
        check({name: x.to(device) for name, x in inputs.items()}, **heads, **options)


@each_device
def test_unaligned_views(device):
    inputs = rope_inputs((2, 5), 3, 32, torch.float16, "tables q_weight")
    check({name: unaligned(x.to(device)) for name, x in inputs.items()}, head_size=32, num_heads=2)


def test_a_rotation_alone_does_not_keep_x():
    inputs, saved = rope_inputs((2, 5), 3, 32, F32, "tables"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape), lambda x: x):
        functional.qk_norm_rope(**inputs | {"x": inputs["x"].requires_grad_()}, head_size=32, num_heads=3)
    assert saved == [inputs["cos"].shape] * 2


@pytest.mark.parametrize(("names", "trained"), [("tables", "cos"), ("places", "x")])
def test_what_has_no_gradient(names, trained):
    inputs = rope_inputs((1, 2), 1, 8, F32, names)
    inputs[trained].requires_grad_()
    with pytest.raises(NotImplementedError, match=f"QKNormRoPE has no gradient for {trained}"):
        functional.qk_norm_rope(**inputs, head_size=8, num_heads=1).sum().backward()
