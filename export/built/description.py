"""One description of a decoder, which every family's adapter fills with views of the model's weights."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ortops.distributed.mesh import Mesh
from ortops.export.built.weight_only import column_order
from ortops.export.quantization.activations import Activations
from ortops.export.quantization.settings import Quantization

_MOST_EXPERTS, _MOST_CHOSEN = 1024, 32  # of the MoE op


class Calibrated(NamedTuple):
    seen: Activations
    settings: Quantization
    gives_logits: bool


@dataclass(frozen=True)
class Linear:
    """The parts are joined when the file is written, such as q, k and v. Each is [outputs..., inputs].

    A part may be a view of a `QuantisedWeight`'s tensor, whose codes are then written as they are.
    """

    weights: list[Tensor]
    biases: list[Tensor] | None
    modules: tuple[Any, ...]  # that it stands for
    activation: str = "none"
    calibrated: Calibrated | None = None  # if it is to be quantised
    factor: float = 1.0  # of the weights and the biases
    order: Tensor | None = None  # of the joined outputs, as they are written
    has_ordered_input: bool = False  # in the act-order of its quantised weight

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


Change = Callable[[Linear], Linear]


@dataclass(frozen=True)
class Norm:
    op: str  # RMSNorm or LayerNorm
    weight: Tensor
    bias: Tensor | None
    eps: float
    zero_centered: bool = False
    factor: float = 1.0  # of the result, for a norm without a bias

    def gain(self) -> Tensor:
        """What the normalised values are multiplied by, in fp32."""
        return (self.weight.float() + self.zero_centered) * self.factor


@dataclass(frozen=True, eq=False)
class Rotary:
    """RoPE on the first channels of a head, of which channel i pairs with i + len(frequencies)."""

    frequencies: Tensor  # fp32
    scale: float = 1.0

    def tables(self, positions: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
        """cos and sin in fp32, [..., head size / 2]. The pairs past the frequencies stay as they are."""
        angles = positions[..., None].float() * self.frequencies.to(positions.device)
        rest = (0, head_size // 2 - len(self.frequencies))
        return F.pad(angles.cos() * self.scale, rest, value=1.0), F.pad(angles.sin() * self.scale, rest)


@dataclass(frozen=True)
class SelfAttention:
    qkv: Linear
    out: Linear
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    rotary: Rotary | None = None
    softcap: float | None = None
    qk_norms: tuple[Norm, Norm] | None = None  # of each head, or as wide as all of q and all of k
    sinks: Tensor | None = None  # [heads]

    def head_order(self) -> Tensor | None:
        """For a partial RoPE, the order of a q or k head's channels that puts each pair half a head apart."""
        pairs = len(self.rotary.frequencies) if self.rotary else 0
        if 2 * pairs in (0, self.head_size):
            return None
        rotated, still = torch.arange(self.head_size, device="cpu").tensor_split([2 * pairs])
        return torch.cat([rotated.view(2, -1), still.view(2, -1)], 1).flatten()

    def ordered_qkv(self) -> Linear:
        """With q and k in `head_order`, which changes no score."""
        if (order := self.head_order()) is None:
            return self.qkv
        rows = torch.arange((self.heads + 2 * self.kv_heads) * self.head_size, device="cpu")
        rotated = rows.view(-1, self.head_size)[: self.heads + self.kv_heads]
        rotated.copy_(rotated[:, order])
        return replace(self.qkv, order=rows)

    def with_linears(self, change: Change) -> "SelfAttention":
        return replace(self, qkv=change(self.qkv), out=change(self.out))

    def shard(self, mesh: Mesh) -> "SelfAttention":
        if mesh.tp > 1 and self.qk_norms and len(self.qk_norms[0].weight) > self.head_size:
            raise ValueError(
                f"tp is {mesh.tp}, and the model's QK-norm runs over all heads at once: export it with tp=1"
            )
        return replace(
            self,
            heads=mesh.share_of(self.heads, "tp", "heads"),
            kv_heads=mesh.share_of(self.kv_heads, "tp", "key and value heads"),
            qkv=self.qkv.columns_of(mesh),
            out=self.out.rows_of(mesh),
            sinks=None if self.sinks is None else mesh.shard(self.sinks, tp=0),
        )


@dataclass(frozen=True)
class CrossAttention:
    norm: Norm
    q: Linear
    kv: Linear  # runs with the encoder
    out: Linear


@dataclass(frozen=True)
class DenseMLP:
    up: Linear
    down: Linear

    def with_linears(self, change: Change) -> "DenseMLP":
        return DenseMLP(change(self.up), change(self.down))

    def shard(self, mesh: Mesh) -> "DenseMLP":
        mesh.share_of(self.down.weights[0].shape[-1], "tp", "MLP columns")
        return DenseMLP(self.up.columns_of(mesh), self.down.rows_of(mesh))

    def with_folded_order(self) -> "DenseMLP":
        """The first layer's rows take the second one's act-order, which then costs nothing."""
        if (order := column_order(self.down.weights[0])) is None:
            return self
        rows = torch.cat([order + index * len(order) for index in range(len(self.up.weights))])
        return DenseMLP(replace(self.up, order=rows), replace(self.down, has_ordered_input=True))


class Experts(NamedTuple):
    """One projection of all experts. Its parts are [experts, outputs, inputs], and join along the outputs."""

    weights: list[Tensor]
    biases: list[Tensor] | None = None


class SharedExpert(NamedTuple):
    mlp: DenseMLP
    gate: Linear  # of one output, whose sigmoid scales the result


@dataclass(frozen=True)
class MoE:
    """docs/ops/moe.md gives the meaning of the MoE op's attributes, from `top_k` to `limit`."""

    router: Linear
    module: Any  # that holds the experts' weights
    up: Experts  # the gate, and what it multiplies
    down: Experts
    top_k: int
    normalize: bool = True
    activation: str = "swiglu"
    alpha: float = 1.0
    beta: float = 0.0
    limit: float = 0.0
    shared: SharedExpert | None = None
    quantised: torch.dtype | None = None  # of the experts' weights

    def __post_init__(self) -> None:
        count = len(self.down.weights[0])
        if count > _MOST_EXPERTS or not 1 <= self.top_k <= min(count, _MOST_CHOSEN):
            raise ValueError(
                f"the model chooses {self.top_k} of {count} experts (num_experts_per_tok), expected 1 to "
                f"{min(count, _MOST_CHOSEN)} of at most {_MOST_EXPERTS}"
            )

    def weight_names(self, module_name: str) -> list[str]:
        """Of the experts, without their biases."""
        return [name for name, x in self.module.named_parameters(module_name) if x.ndim == 3]

    def with_linears(self, change: Change) -> "MoE":
        """Neither the router nor the shared expert's gate."""
        shared = self.shared and self.shared._replace(mlp=self.shared.mlp.with_linears(change))
        return replace(self, shared=shared)

    def shard(self, mesh: Mesh) -> "MoE":
        """Every rank routes alike, and has a share of each expert's columns."""
        mesh.share_of(self.down.weights[0].shape[-1], "tp", "columns of each expert")
        weights, biases = ([mesh.shard(x, tp=1) for x in parts or ()] for parts in self.up)
        down = [mesh.shard(x, tp=2) for x in self.down.weights]
        return replace(
            self,
            up=Experts(weights, biases or None),
            down=Experts(down, None if mesh.tp_rank else self.down.biases),
            shared=self.shared and self.shared._replace(mlp=self.shared.mlp.shard(mesh)),
        )


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm | None
    attention: SelfAttention
    mlp_norm: Norm | None
    mlp: DenseMLP | MoE
    cross: CrossAttention | None = None
    output_norms: tuple[Norm, Norm] | None = None  # of attention's result and the MLP's, before the residual
    is_parallel: bool = False  # so its dense MLP reads the layer's input, as attention does

    def with_linears(self, change: Change) -> "Layer":
        """Those of the decoder's graph that can be quantised."""
        attention = self.attention.with_linears(change)
        cross = self.cross and replace(self.cross, q=change(self.cross.q), out=change(self.cross.out))
        return replace(self, attention=attention, cross=cross, mlp=self.mlp.with_linears(change))

    def shard(self, mesh: Mesh) -> "Layer":
        return replace(self, attention=self.attention.shard(mesh), mlp=self.mlp.shard(mesh))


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

    # What tells positions apart, beside each layer's RoPE. The last two are written in fp32.
    position_table: Tensor | None = None
    alibi_slopes: Tensor | None = None  # [heads]
    distance_bias: Tensor | None = None  # [heads, distances]

    def with_linears(self, change: Change) -> "Decoder":
        return replace(
            self, layers=[layer.with_linears(change) for layer in self.layers], head=change(self.head)
        )

    def layer_linears(self) -> list[Linear]:
        """Those that `with_linears` changes, but for the head."""
        found = []

        def listed(linear: Linear) -> Linear:
            found.append(linear)
            return linear

        for layer in self.layers:
            layer.with_linears(listed)
        return found

    def shard(self, mesh: Mesh) -> "Decoder":
        """A rank's heads and MLP columns. Every rank has the embedding and the head."""
        layers = [layer.shard(mesh) for layer in self.layers]
        slopes = None if self.alibi_slopes is None else mesh.shard(self.alibi_slopes, tp=0)
        return replace(self, layers=layers, alibi_slopes=slopes)
