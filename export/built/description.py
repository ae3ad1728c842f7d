"""One description of a decoder, which every family's adapter fills with views of the model's weights."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ortops.distributed.mesh import Mesh
from ortops.export.quantization.activations import Activations
from ortops.export.quantization.settings import Quantization


class Calibrated(NamedTuple):
    seen: Activations
    settings: Quantization
    gives_logits: bool


@dataclass(frozen=True)
class Linear:
    """The parts are joined when the file is written, such as q, k and v. Each is [outputs..., inputs]."""

    weights: list[Tensor]
    biases: list[Tensor] | None
    modules: tuple[Any, ...]  # that it stands for
    activation: str = "none"
    calibrated: Calibrated | None = None  # if it is to be quantised

    def columns_of(self, mesh: Mesh) -> "Linear":
        """A rank's share of each part's outputs."""
        weights, biases = (
            [mesh.shard(x, tp=0) for x in parts or ()] for parts in (self.weights, self.biases)
        )
        return replace(self, weights=weights, biases=biases or None)

    def rows_of(self, mesh: Mesh) -> "Linear":
        """A rank's share of the inputs. The ranks' results add up, so only the first has the bias."""
        weights = [mesh.shard(weight, tp=-1) for weight in self.weights]
        calibrated = self.calibrated and self.calibrated._replace(
            seen=self.calibrated.seen.of_channels(lambda x: mesh.shard(x, tp=-1))
        )
        return replace(
            self, weights=weights, biases=None if mesh.tp_rank else self.biases, calibrated=calibrated
        )


@dataclass(frozen=True)
class Norm:
    op: str  # RMSNorm or LayerNorm
    weight: Tensor
    bias: Tensor | None
    eps: float
    zero_centered: bool = False
    factor: float = 1.0  # of the result


@dataclass(frozen=True)
class SelfAttention:
    qkv: Linear
    out: Linear
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    qk_norms: tuple[Norm, Norm] | None = None


@dataclass(frozen=True)
class CrossAttention:
    norm: Norm
    q: Linear
    kv: Linear  # runs with the encoder
    out: Linear


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm | None  # an EAGLE head starts without one
    attention: SelfAttention
    mlp_norm: Norm
    up: Linear
    down: Linear
    cross: CrossAttention | None = None
    output_norms: tuple[Norm, Norm] | None = None  # of attention's result and the MLP's, before the residual

    def with_linears(self, change: Callable[[Linear], Linear]) -> "Layer":
        """Those of the decoder's graph."""
        attention = replace(self.attention, qkv=change(self.attention.qkv), out=change(self.attention.out))
        cross = self.cross and replace(self.cross, q=change(self.cross.q), out=change(self.cross.out))
        return replace(self, attention=attention, cross=cross, up=change(self.up), down=change(self.down))

    def shard(self, mesh: Mesh) -> "Layer":
        whole = self.attention
        attention = replace(
            whole,
            heads=mesh.share_of(whole.heads, "tp", "heads"),
            kv_heads=mesh.share_of(whole.kv_heads, "tp", "key and value heads"),
            qkv=whole.qkv.columns_of(mesh),
            out=whole.out.rows_of(mesh),
        )
        mesh.share_of(self.down.weights[0].shape[-1], "tp", "MLP columns")
        return replace(self, attention=attention, up=self.up.columns_of(mesh), down=self.down.rows_of(mesh))


class Taps(NamedTuple):
    """The features for a draft head: a projection of some layers' inputs, or else the final norm's result."""

    layers: list[int]
    projection: Linear | None
    norms: Sequence[Norm] = ()  # of each of those inputs
    joined_norm: Norm | None = None  # of all of them, side by side


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor
    layers: list[Layer]
    final_norm: Norm
    head: Linear
    max_length: int | None

    embedding_scale: float = 1.0
    embedding_norm: Norm | None = None
    residual_is_normalised: bool = False
    logit_softcap: float | None = None
    taps: Taps | None = None
    # For an export in 16 bits, the addresses of the model's weights that stay in fp32.
    fp32_weights: Mapping[torch.dtype, Collection[int]] = field(default_factory=dict)

    # What tells positions apart. The last three are fp32.
    position_table: Tensor | None = None
    rotary: tuple[Tensor, Tensor] | None = None  # cos and sin, [max_length, head size / 2]
    alibi_slopes: Tensor | None = None  # [heads]
    distance_bias: Tensor | None = None  # [heads, distances]

    def with_linears(self, change: Callable[[Linear], Linear]) -> "Decoder":
        return replace(
            self, layers=[layer.with_linears(change) for layer in self.layers], head=change(self.head)
        )

    def shard(self, mesh: Mesh) -> "Decoder":
        """A rank's heads and MLP columns. Every rank has the embedding and the head."""
        layers = [layer.shard(mesh) for layer in self.layers]
        slopes = None if self.alibi_slopes is None else mesh.shard(self.alibi_slopes, tp=0)
        return replace(self, layers=layers, alibi_slopes=slopes)
