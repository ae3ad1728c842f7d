"""Writes quantised checkpoints of random codes, each with a plain one that holds its dequantised weights.

A format is its settings, and a function from a layer's name and shape to its tensors and their values.
"""

import json
import shutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Format(NamedTuple):
    settings: dict
    layer: Callable
    file: str = "config.json"  # that holds the settings


def words(values, bits, axis=-1, places=None):
    """int32. The i-th value of each run along `axis` is at field `places[i]` of its word."""
    count = 32 // bits
    values = np.moveaxis(np.asarray(values, np.int64), axis, -1)
    values = np.pad(values, [(0, 0), (0, -values.shape[-1] % count)]).reshape(len(values), -1, count)
    total = (values * 2 ** (bits * np.array(places or range(count)))).sum(-1)
    return torch.from_numpy(np.moveaxis(total.astype(np.uint32).view(np.int32), -1, axis).copy())


def random_scales(rows, groups, largest_code):
    """They fit bf16 and fp16 alike."""
    return ((0.5 + torch.rand(rows, groups)) * 0.25 / largest_code).bfloat16().float()


def _groups(name, columns, size, act_order):
    """With act-order, the layers of one input agree on it, unless it is "each"."""
    index = torch.arange(columns) // (columns if size == -1 else size)
    if not act_order:
        return index
    seed = sum((name if act_order == "each" else name.rpartition(".")[0]).encode())
    return index[torch.randperm(columns, generator=torch.Generator().manual_seed(seed))]


def _integers(rows, index, bits, symmetric):
    """Unsigned codes and zero points, the scales, and the values."""
    middle, groups = 2 ** (bits - 1), int(index.max()) + 1
    codes, scales = torch.randint(2 * middle, (rows, len(index))), random_scales(rows, groups, middle)
    zeros = torch.full((rows, groups), middle) if symmetric else torch.randint(2 * middle, (rows, groups))
    return codes, zeros, scales, (codes - zeros[:, index]) * scales[:, index]


def gptq(bits=4, group_size=32, sym=True, desc_act=False, writer="autogptq", **more):
    def layer(name, rows, columns):
        index = _groups(name, columns, group_size, desc_act)
        codes, zeros, scales, values = _integers(rows, index, bits, sym)
        stored = words((zeros.T - int(writer == "autogptq")) % 2**bits, bits)
        if writer == "gptqmodel":
            stored -= 0x11111111 if bits == 4 else 0x01010101
        tensors = {"qweight": words(codes.T, bits, 0), "qzeros": stored, "scales": scales.T.half()}
        bias = {"bias": torch.zeros(rows)} if writer == "autogptq" else {}
        return tensors | {"g_idx": index.int()} | bias, values

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym}
    settings |= {"desc_act": bool(desc_act), "damp_percent": 0.01, "is_marlin_format": False}
    settings |= {
        "autogptq": {},
        "gptqmodel": {"checkpoint_format": "gptq", "meta": {"quantizer": ["gptqmodel:2.2.0"]}},
        "v2": {"checkpoint_format": "gptq_v2"},
    }[writer]
    return Format(settings | more, layer)


def awq(group_size=32, **more):
    def layer(name, rows, columns):
        codes, zeros, scales, values = _integers(rows, _groups(name, columns, group_size, False), 4, False)
        qweight, qzeros = (words(x.T, 4, places=[0, 4, 1, 5, 2, 6, 3, 7]) for x in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T.half()}, values

    settings = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}
    return Format(settings | {"zero_point": True} | more, layer)


def config_group(targets=("Linear",), activations=None, **weights):
    return {"targets": list(targets), "weights": weights, "input_activations": activations}


def compressed(layer, format, *groups, **more):
    settings = {"quant_method": "compressed-tensors", "format": format, "ignore": ["lm_head"]}
    settings |= {"config_groups": {f"group_{index}": group for index, group in enumerate(groups)}}
    return Format(settings | {"quantization_status": "compressed", "sparsity_config": {}} | more, layer)


def compressed_int(bits=4, group_size=32, symmetric=True, act_order=False, packed=True, **more):
    def layer(name, rows, columns):
        index = _groups(name, columns, group_size, act_order)
        codes, zeros, scales, values = _integers(rows, index, bits, symmetric)
        tensors = {"weight_scale": scales.bfloat16()} | ({"weight_g_idx": index.int()} if act_order else {})
        if packed:
            tensors |= {"weight_packed": words(codes, bits), "weight_shape": torch.tensor([rows, columns])}
        else:
            tensors["weight"] = (codes - 2 ** (bits - 1)).to(torch.int8)
        if not symmetric:
            signed = (zeros - 2 ** (bits - 1)).to(torch.int8)
            tensors["weight_zero_point"] = words(zeros, bits, 0) if packed else signed
        return tensors, values

    strategy = (
        {"strategy": "channel"} if group_size == -1 else {"strategy": "group", "group_size": group_size}
    )
    group = config_group(num_bits=bits, type="int", symmetric=symmetric, **strategy)
    return compressed(layer, "pack-quantized" if packed else "int-quantized", group, **more)


def fp8_layer(block=(None, None), key="weight_scale", shaped=lambda x: x, extra=()):
    """`block` is the rows and columns of one scale, where None is all. `extra` are further scalars."""

    def layer(name, rows, columns):
        across, along = (
            torch.arange(rows) // (block[0] or rows),
            torch.arange(columns) // (block[1] or columns),
        )
        codes = (100 * torch.randn(rows, columns)).clamp(-448, 448).to(FP8)
        scales = (0.5 + torch.rand(int(across[-1]) + 1, int(along[-1]) + 1)) * 1.5e-3
        tensors = {"weight": codes, key: shaped(scales), **{own: torch.tensor(0.02) for own in extra}}
        return tensors, codes.float() * scales[across][:, along]

    return layer


def fp8_blocks(**more):
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    return Format(settings | more, fp8_layer((128, 128), "weight_scale_inv"))


def by_name(default, **others):
    """A function for a format. The layers whose names end so have those functions, or stay floats."""

    def layer(name, rows, columns):
        own = next((own for end, own in others.items() if name.endswith(end)), default)
        return own and own(name, rows, columns)

    return layer


def _mxfp4(weight):
    experts, columns, rows = weight.shape
    codes = torch.randint(16, (experts, rows, columns // 32, 32))
    exponents = torch.randint(121, 125, codes.shape[:-1])
    blocks = codes[..., 0::2] + 16 * codes[..., 1::2]
    values = E2M1[codes] * 2.0 ** (exponents[..., None] - 127)
    return {"blocks": blocks.byte(), "scales": exponents.byte()}, values.flatten(2).mT


MXFP4 = Format({"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, lambda *_: None)


def write_settings(folder, format):
    content = format.settings
    if format.file == "config.json":
        content = json.loads((folder / "config.json").read_text()) | {"quantization_config": content}
    (folder / format.file).write_text(json.dumps(content))


def save_quantised(model, folder, format, also=()):
    """Gives the quantised folder and the plain one. The blocks' linear layers change, and those in `also`."""
    quantised, plain = folder / "quantised", folder / "plain"
    model.save_pretrained(plain)
    shutil.copytree(plain, quantised)
    floats = load_file(plain / "model.safetensors")
    saved, is_transposed = dict(floats), model.config.model_type == "gpt2"
    for key, weight in sorted(floats.items()):
        name = key.removesuffix(".weight")
        is_inner = any(part.isdigit() for part in name.split(".")) and not name.endswith(("gate", "router"))
        if format.settings.get("quant_method") == "mxfp4" and weight.ndim == 3:
            tensors, floats[key] = _mxfp4(saved.pop(key))
            saved |= {f"{key}_{own}": x for own, x in tensors.items()}
        elif weight.ndim == 2 and key != name and (is_inner or name.endswith(also)):
            flips = is_transposed and is_inner
            if made := format.layer(name, *(weight.T if flips else weight).shape):
                del saved[key]
                saved = {f"{name}.{own}": x for own, x in made[0].items()} | saved
                floats[key] = made[1].T if flips else made[1]
    for own, tensors in ((quantised, saved), (plain, floats)):
        save_tensors(own, tensors)
    write_settings(quantised, format)
    return quantised, plain


def save_tensors(folder, tensors):
    copies = {key: x.clone(memory_format=torch.contiguous_format) for key, x in tensors.items()}
    (folder / "model.safetensors").unlink(missing_ok=True)  # some may be mapped from it
    save_file(copies, folder / "model.safetensors", {"format": "pt"})


def change_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_tensors(folder, tensors)
