"""What a GPU gets from a build and from ONNX Runtime, and the refusal of what it cannot run."""

import struct
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from onnx import numpy_helper

import ortops
from ortops import _C
from ortops.cli import main
from ortops.runtime import environment, fitness, gpu_code
from ortops.runtime.environment import CPU, CUDA
from tests.support.harness import has_fp8_gemms, node_model, parsed
from tests.support.machines import DEFAULT_BUILD, pretend_gpu
from tests.support.released import DATA

FP8_FOLDER = DATA / "format1/mistral-fp8"
FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("capability", "built", "expected"),
    [
        *((gpu, DEFAULT_BUILD, f"sm_{gpu}") for gpu in (80, 86, 89, 100, 120)),
        (90, DEFAULT_BUILD, "sm_90a"),
        (103, DEFAULT_BUILD, "sm_100"),
        (121, DEFAULT_BUILD, "sm_120"),
        (110, DEFAULT_BUILD, "compute_90"),
        (130, DEFAULT_BUILD, "compute_90"),
        (89, "80-real 89-virtual", "sm_80"),
        (90, "80-virtual 89-virtual", "compute_89"),
        (120, "80-real 90a-real 80-virtual", "compute_80"),
        (100, "90a-real", "None"),
        (121, "120a-real", "None"),
        (80, "89-real 89-virtual", "None"),
    ],
)
def test_the_code_that_a_gpu_runs(capability, built, expected):
    assert str(gpu_code.chosen_for(capability, gpu_code.parse(built))) == expected


def test_the_installed_library_holds_what_it_lists():
    listed = gpu_code.parse(environment.platform().architectures)
    assert set(gpu_code.held_by(Path(ortops.library_path()))) == set(listed)


def test_onnxruntimes_code_can_be_read():
    assert any(code.runs_on(90) for code in gpu_code.held_by(environment._provider_library()))


def library_with(path, *entries):
    """An ELF file with one fatbin. An entry is (kind, architecture, flags)."""
    body = b"".join(struct.pack("<H2xIQ12xI8xQ16x", k, 64, 8, n, flags) + bytes(8) for k, n, flags in entries)
    fatbin, names = struct.pack("<I2xHQ", 0xBA55ED50, 16, len(body)) + body, b".nv_fatbin\0"
    sections = [(0, 192 + len(names), len(fatbin)), (10, 192, len(names))]
    header = struct.pack("<4s36xQ10xHHH", b"\x7fELF", 64, 64, 2, 1)
    path.write_bytes(header + b"".join(struct.pack("<I20xQQ24x", *x) for x in sections) + names + fatbin)
    return path


AS_RELEASED = [(2, 80, 0), (2, 89, 0), (2, 90, 1 << 20), (2, 120, 1 << 20)]


def info(capsys):
    assert main(["info"]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("capability", [100, 103, 121])
def test_a_gpu_that_onnxruntime_has_no_code_for(tmp_path, monkeypatch, capsys, caplog, capability):
    pretend_gpu(
        monkeypatch, "card", capability, provider_library=library_with(tmp_path / "a.so", *AS_RELEASED)
    )
    problem = "this onnxruntime-gpu has code only for sm_80, sm_89, sm_90a, sm_120a: install a release"
    assert "CUDA      not available\n" in (printed := info(capsys)) and problem in printed
    model = parsed("(float[2] x) => (float[2] y)", "y = Relu(x)")
    with pytest.raises(RuntimeError, match=f"{problem}.*CMAKE_CUDA_ARCHITECTURES={capability}"):
        ortops.InferenceSession(model, [CUDA])
    assert ortops.InferenceSession(model).get_providers() == [CPU] and problem in caplog.text


def test_onnxruntime_with_ptx_or_that_cannot_be_read_is_not_refused(tmp_path, monkeypatch):
    with_ptx = library_with(tmp_path / "ptx.so", *AS_RELEASED, (1, 90, 0))
    (tmp_path / "empty.so").touch()
    (tmp_path / "cut.so").write_bytes(with_ptx.read_bytes()[:100])
    for name in ("ptx.so", "empty.so", "cut.so", "absent.so"):
        pretend_gpu(monkeypatch, "B200", 100, provider_library=tmp_path / name)
        assert environment.cuda_problems() == []


def test_info_lists_machine_code_and_ptx(monkeypatch, capsys):
    facts = pretend_gpu(monkeypatch, "A10", 86)
    facts.gpus += [
        type(facts)(name=name, capability=n, memory_bytes=2**34) for name, n in [("T4", 75), ("new", 130)]
    ]
    for line in (
        "kernels   CPU; machine code for sm_80, sm_86, sm_89, sm_90a, sm_100, sm_120; PTX for compute_90; ",
        "0: A10, sm_86, 24 GiB; runs sm_86, without fp8 GEMMs\n",
        "1: T4, sm_75, 16 GiB; not usable\n",
        "runs compute_90 (PTX, which the driver compiles at first use), with fp8 GEMMs\n",
        "CUDA      ready on GPU 0, 2\nto do     the T4 is sm_75, and ortops needs sm_80",
    ):
        assert line in info(capsys)


@pytest.mark.parametrize(
    ("capability", "built", "toolkit", "message"),
    [
        (89, "90a-real", 13000, "built for sm_90a: reinstall ortops with ORTOPS_CUDA_ARCHITECTURES=89$"),
        (90, "80-real", 13000, "ORTOPS_CUDA_ARCHITECTURES=90a$"),
        (110, DEFAULT_BUILD, 13020, r"cannot compile this build's PTX, of CUDA 13\.2: upgrade the driver"),
    ],
)
def test_a_build_without_code_for_the_gpu(monkeypatch, capability, built, toolkit, message):
    pretend_gpu(monkeypatch, "card", capability, built, toolkit)
    with pytest.raises(RuntimeError, match=message):
        ortops.InferenceSession(FP8_FOLDER, [CUDA])


def test_among_mixed_cards_the_cure_serves_all_and_one_that_works_is_named(monkeypatch, caplog):
    facts = pretend_gpu(monkeypatch, "L4", 89, "90a-real")
    facts.gpus.append(type(facts)(name="H100", capability=90))
    monkeypatch.setattr(environment, "_onnxruntime_problem", lambda: None)
    assert not environment.defaults_to_cuda()
    assert "ORTOPS_CUDA_ARCHITECTURES=89,90a. GPU 1 would work: pass it as device_id" in caplog.text


def test_machine_code_of_a_later_toolkit_is_not_refused(monkeypatch):
    pretend_gpu(monkeypatch, "L4", 89, toolkit=13020)
    assert environment.cuda_problems() == [] and environment.fp8_problem() is None


@pytest.mark.parametrize(
    ("capability", "built", "cure"),
    [
        (86, DEFAULT_BUILD, "fp8 GEMMs need sm_89 or later: quantise to int8"),
        (89, "80-real 89-virtual", "no fp8 GEMMs: reinstall ortops with ORTOPS_CUDA_ARCHITECTURES=89"),
        (120, "80-virtual", "no fp8 GEMMs: reinstall ortops with ORTOPS_CUDA_ARCHITECTURES=120"),
    ],
)
def test_fp8_gemms_are_refused_at_opening(monkeypatch, capsys, capability, built, cure):
    pretend_gpu(monkeypatch, "card", capability, built)
    monkeypatch.setattr(_C, "new_stream", lambda gpu: 1)
    monkeypatch.setattr("ortops.runtime.cuda_graph._idle_streams", {0: []})
    for opener in (ortops.InferenceSession, ortops.Generator):
        with pytest.raises(RuntimeError, match=f"cannot run here. FusedQuantLinear: .*{cure}"):
            opener(FP8_FOLDER)
    assert main(["generate", str(FP8_FOLDER), "Hello"]) == 1 and cure in capsys.readouterr().err
    assert ortops.Generator(FP8_FOLDER, [CPU]).generate([[5, 6]], 1)


def test_other_uses_of_8_bits_are_not_refused(monkeypatch):
    pretend_gpu(monkeypatch, "A100", 80)
    for model in (
        onnx.load(DATA / "format1/llama-int8/model.onnx", load_external_data=False),
        node_model("MoE", {"x": torch.float16, "up_weight": FP8}, {"y": torch.float16}),
        node_model("Quantize", {"x": torch.float16, "target_type": FP8}, {"q": FP8}),
    ):
        assert fitness.Needs.of(model).fp8_refusal(0) is None


def test_a_file_that_the_gpu_cannot_run_is_checked_on_the_cpu(monkeypatch, caplog):
    pretend_gpu(monkeypatch, "A100", 80)
    monkeypatch.setattr(_C, "free_memory", lambda gpu: 2**31)
    fp8 = fitness.Needs.of(onnx.load(FP8_FOLDER / "model.onnx", load_external_data=False))
    assert fitness.provider_for_check(fp8) == CPU and "no fp8 GEMMs" in caplog.text
    assert fitness.provider_for_check(fitness.Needs(2**30, None)) == CUDA
    large = fitness.Needs(2**31, None)
    assert fitness.provider_for_check(large) == CPU and "take 2.0 GiB" in caplog.text
    assert fitness.provider_for_check(large, is_later=True) == CUDA


@pytest.mark.gpu
@pytest.mark.parametrize("weight", [torch.int8, FP8], ids=["int8", "fp8"])
def test_a_plain_session_refuses_fp8_gemms_as_it_makes_the_node(weight):
    inputs = {"x": torch.float16, "weight": weight, "weight_scale": torch.float32}
    model = node_model("FusedQuantLinear", inputs, {"y": torch.float16}).SerializeToString()
    ortops.register(options := ort.SessionOptions())
    if weight == torch.int8 or has_fp8_gemms():
        assert ort.InferenceSession(model, options, [CUDA], enable_fallback=0).get_providers()[0] == CUDA
        return
    with pytest.raises(Exception, match=r"FusedQuantLinear: this GPU is sm_.*fp8 GEMMs"):
        ort.InferenceSession(model, options, [CUDA], enable_fallback=0)


@pytest.mark.gpu
def test_weights_that_do_not_fit_are_refused_with_the_cure():
    model = onnx.load_from_string(parsed("(float[1] x) => (float[n] y)", "y = Add(x, weight)"))
    model.graph.initializer.append(numpy_helper.from_array(np.ones(2**25, np.float32), "weight"))
    with pytest.raises(RuntimeError, match=r"does not fit.*gpu_mem_limit.*weights take 0\.1 GiB.*--quantize"):
        ortops.InferenceSession(model.SerializeToString(), [(CUDA, {"gpu_mem_limit": 2**24})])
