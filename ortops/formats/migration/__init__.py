"""Opens the decoder or the draft head of an earlier format, by rewriting its graph in memory."""

from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ortops import _C, formats
from ortops.bodies import attach_bodies
from ortops.formats.generation import damaged
from ortops.formats.migration.paging import make_paged, require_format1_decoder
from ortops.formats.migration.unfused import recover_attention
from ortops.formats.saving import inlined


def _parsed(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load_from_string(path.read_bytes())
    except DecodeError as error:
        raise formats.not_onnx(path) from error
    if not model.HasField("graph") or not model.opset_import:  # cut between two fields
        raise formats.not_onnx(path)
    return model


def current_graph(path: Path) -> Path | bytes:
    """`path` itself if it has today's format, and else the serialised model in that format.

    The result's external data still lies beside `path`. No weight is read, and nothing is written.
    """
    proto = _parsed(path)
    version = {entry.key: entry.value for entry in proto.metadata_props}.get(formats.VERSION_KEY, "1")
    formats.check_version(version, path)
    if version == str(formats.VERSION):
        return path

    is_fused = any(node.domain == _C.DOMAIN for node in proto.graph.node)
    del proto.functions[:]  # the bodies of format 1
    try:
        model = ir.from_proto(proto)
        require_format1_decoder(model.graph)
        if not is_fused:
            recover_attention(model.graph)
        make_paged(model)
    except (ValueError, ir.serde.SerdeError) as error:
        raise damaged(path, error) from error
    model.metadata_props[formats.VERSION_KEY] = str(formats.VERSION)
    proto = attach_bodies(ir.to_proto(model))
    content: bytes = (proto if is_fused else inlined(proto)).SerializeToString()
    return content
