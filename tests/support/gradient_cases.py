"""Float64 gradients of the references, and the bounds that ours must keep. The benchmarks use them too."""

import itertools

import torch

from ortops.export import reference
from ortops.export.ops.attention_reference import heads_apart
from tests.support import cases

WITHOUT_GRADIENT = ("alibi_slopes",)
VALID_TOKENS = 90


def differentiable(inputs):
    return [name for name, x in inputs.items() if x.is_floating_point() and name not in WITHOUT_GRADIENT]


def gradients_of(function, inputs, upstream, **options):
    """By name. An input that the result does not depend on gets zeros."""
    leaves = {name: inputs[name].detach().requires_grad_() for name in differentiable(inputs)}
    with torch.enable_grad():
        outputs = cases.as_list(function(**inputs | leaves, **options))
        used = [
            (y, dy.to(y))
            for y, dy in zip(outputs, upstream, strict=True)
            if dy is not None and y.requires_grad
        ]
        if not used:
            return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
        ys, dys = zip(*used, strict=True)
        found = torch.autograd.grad(ys, list(leaves.values()), dys, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def _widened(inputs):
    return {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}


def _rounding(dtype):
    return torch.finfo(dtype).eps / 2


def _assert_within(name, actual, wanted, allowed):
    """`allowed` is on top of the result's own rounding."""
    assert actual.shape == wanted.shape, name
    info = torch.finfo(actual.dtype)
    allowed = allowed + info.eps / 2 * (wanted.abs() + info.tiny * (allowed > 0))
    error = (actual.to(wanted.device) - wanted).abs()
    wrong = ~(error <= allowed)
    assert not wrong.any(), (
        f"d{name}: {wrong.sum()} of {wrong.numel()} are wrong, from {wrong.nonzero()[0].tolist()} on, "
        f"by up to {(error / allowed)[wrong].max():.3g} times what is allowed"
    )


def _assert_norm(op, inputs, upstream, gradients, **options):
    wide = _widened(inputs)
    if "residual" in inputs:  # the sum is rounded first
        wide |= {"x": (inputs["x"] + inputs["residual"]).double(), "residual": torch.zeros_like(wide["x"])}
    wanted = gradients_of(getattr(reference, op), wide, upstream, **options)
    x, dy = wide["x"], upstream[0].double()
    centred = x - x.mean(-1, keepdim=True) if op == "layer_norm" else x
    inverse_std = (centred.square().mean(-1, keepdim=True) + options.get("eps", 1e-6)).rsqrt()
    # fp32 rounds the mean too, which counts for much where it is far above the deviation.
    size = x.abs() * inverse_std + 1
    terms = (dy * (wide["weight"].abs() + 1)).abs() * inverse_std
    allowed = 5e-7 * (terms + size * (terms * size).mean(-1, keepdim=True) + wanted["x"].abs())
    of_sums = 5e-7 * (dy.abs() * size).sum_to_size(x.shape[-1])
    for name, actual in gradients.items():
        _assert_within(name, actual, wanted[name], allowed if name in ("x", "residual") else of_sums)


def _assert_softmax(inputs, upstream, gradients, **options):
    """The saved result is rounded to the dtype."""
    wanted = gradients_of(reference.softmax, _widened(inputs), upstream, **options)["x"]
    (y,), dy, info = (
        cases.exact("softmax", inputs, **options),
        upstream[0].double().abs(),
        torch.finfo(inputs["x"].dtype),
    )
    y_error = (info.eps / 2 + 5e-6) * y + info.tiny * info.eps / 2 * (y > 0)
    allowed = y_error * (dy + (y * dy).sum(-1, keepdim=True)) + y * (y_error * dy).sum(-1, keepdim=True)
    _assert_within("x", gradients["x"], wanted, 1.01 * abs(options.get("scale", 1)) * allowed)


def _attention_terms(inputs, dy, dlse=None, dropout=0.0, **options):
    """For each element of each gradient, the sum of its terms' sizes. Attention on magnitudes gives those."""
    inputs = {name: x.float().nan_to_num(0) if x.is_floating_point() else x for name, x in inputs.items()}
    (q, k, v), dy, kept = (inputs[name] for name in "qkv"), dy.float(), 1 / (1 - dropout)

    def mixed(values):
        return reference.attention(**inputs | {"v": values}, **options | {"return_lse": True})

    # Five times the usual size of dy.v in a row: as [tokens..., heads, 1], and laid out as the log-sum-exp.
    size = 5 * kept * (dy.square() * mixed(v.square())[0]).sum(-1, keepdim=True).sqrt()
    as_lse = size.squeeze(-1).permute(
        (1, 0) if q.ndim == 3 else (0, 2, 1) if options.get("batch_first", True) else (1, 2, 0)
    )
    as_lse += 0 if dlse is None else dlse.abs()
    scale = abs(options.get("scale", q.shape[-1] ** -0.5))
    with torch.enable_grad():
        inputs |= {"bias": inputs["bias"].requires_grad_()} if "bias" in inputs else {}
        y, lse = mixed(values := k.abs().requires_grad_())

    def back(output, source, upstream):
        return torch.autograd.grad(output, source, upstream, retain_graph=True)[0].abs()

    terms = {
        "q": scale * size * y.detach(),
        "k": scale * back(y, values, size * q.abs()),
        "v": kept * back(y, values, dy.abs()),
    }
    return terms | ({"bias": back(lse, inputs["bias"], as_lse)} if "bias" in inputs else {})


def _assert_attention(inputs, upstream, gradients, **options):
    """The saved result, the weights and the scores' gradients are rounded to the dtype."""
    heads = options.pop("num_heads", None), options.pop("num_kv_heads", None)

    def apart(named):
        named = dict(named)
        joined = named.pop("q", None), named.pop("k", named.pop("kv", None)), named.pop("v", None)
        return (
            dict(zip("qkv", heads_apart(named.pop("qkv", joined[0]), *joined[1:], *heads), strict=True))
            | named
        )

    dtype, inputs, gradients = upstream[0].dtype, apart(inputs), apart(gradients)
    upstream = [upstream[0].reshape(inputs["q"].shape), *upstream[1:]]
    wanted = gradients_of(reference.attention, _widened(inputs), upstream, **options)
    terms = _attention_terms(inputs, *upstream, **options)
    for name, actual in gradients.items():
        smallest = (1e-6 if dtype == torch.float16 else 1e-30) * (terms[name] > 0)  # zeros are exact
        _assert_within(name, actual, wanted[name], (_rounding(dtype) + 1e-5) * terms[name] + smallest)
    return {name: float((gradients[name].to(x) - x).norm() / x.norm()) for name, x in wanted.items()}


def _assert_matmul(op, inputs, upstream, gradients, **options):
    wanted = gradients_of(getattr(reference, op), _widened(inputs), upstream, **options)
    activation = options.pop("activation", None)
    dy, rounding = upstream[0].double().abs(), _rounding(upstream[0].dtype)
    if activation:  # the GEMM's result and its gradient are rounded
        linear = cases.exact(op, inputs)[0].abs()
        gated = linear.shape != dy.shape
        dy = 3 * (
            torch.cat([dy * (1 + linear).chunk(2, -1)[0] * (1 + linear).chunk(2, -1)[1]] * 2, -1)
            if gated
            else dy
        )
    terms = gradients_of(
        getattr(reference, op), {n: x.abs() for n, x in _widened(inputs).items()}, [dy], **options
    )
    # A broadcast operand's gradient is a sum of rounded matmuls.
    is_rounded = activation or (op == "matmul" and inputs["a"].shape[:-2] != inputs["b"].shape[:-2])
    for name, actual in gradients.items():
        _assert_within(name, actual, wanted[name], (1e-6 + rounding * bool(is_rounded)) * terms[name])


def assert_gradients(op, inputs, upstream, gradients, **options):
    """Holds each gradient, element by element, to float64. For attention, gives the errors in the 2-norm."""
    assert {name: x.dtype for name, x in gradients.items()} == {
        n: inputs[n].dtype for n in differentiable(inputs)
    }
    if op.endswith("attention"):
        return _assert_attention(inputs, upstream, gradients, **options)
    if op == "softmax":
        return _assert_softmax(inputs, upstream, gradients, **options)
    return (_assert_norm if "norm" in op else _assert_matmul)(op, inputs, upstream, gradients, **options)


def required_norms():
    return [f"{op}-{centred}" for op in ("rms_norm", "layer_norm") for centred in ("plain", "zero_centered")]


def required_softmax():
    return [f"softmax-{mask}" for mask in ("plain", "padding", "causal")]


def required_attention():
    for bias, mask, dropout in itertools.product(
        ["none", "before", "after"], ["none", "padding", "causal"], [0, 0.1]
    ):
        yield f"self_attention-bias_{bias}-mask_{mask}-dropout_{dropout}"
    for keys, mask, dropout in itertools.product([128, 96], ["none", "padding"], [0, 0.1]):
        yield f"cross_attention-keys_{keys}-mask_{mask}-dropout_{dropout}"


def required(name, full_mask=False):
    """The op, inputs and options of such a name. A `full_mask` has a query axis, and hides padded queries."""
    op, *traits = name.split("-")
    if "norm" in op:
        inputs = cases.norm_inputs((32, 1024), torch.float32, bias=op == "layer_norm")
        return op, inputs, {"eps": 1e-5, "zero_centered": traits == ["zero_centered"]}

    def padding(keys):
        mask = cases.padding_mask([VALID_TOKENS] * 32, keys)
        return {"mask": mask & (torch.arange(128) < VALID_TOKENS)[:, None] if full_mask else mask}

    if op == "softmax":
        inputs = {"x": (8 * torch.randn(32, 16, 128, 128)).half()} | (
            padding(128) if traits == ["padding"] else {}
        )
        return op, inputs, {"scale": 1 / 8, "causal": traits == ["causal"]}

    traits = dict(trait.split("_") for trait in traits)
    keys, dropout = int(traits.get("keys", 128)), float(traits["dropout"])
    shapes = {"qkv": (128, 3)} if op == "self_attention" else {"q": (128,), "kv": (keys, 2)}
    inputs = {name: torch.randn(32, *shape, 16, 64).half() for name, shape in shapes.items()}
    if traits.get("bias", "none") != "none":
        inputs["bias"] = torch.randn(1, 16, 128, 128).half()
    inputs |= {} if traits["mask"] == "none" else padding(keys)
    inputs |= {"seed": torch.tensor(1234)} if dropout else {}
    options = {"causal": traits["mask"] == "causal", "bias_before_scale": traits.get("bias") == "before"}
    return op, inputs, options | {"dropout": dropout}
