"""Writes an export beside its destination, and moves it there only when it is whole."""

import errno
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ortops import _C, formats
from ortops.bodies import attach_bodies
from ortops.formats.inspection import walk_nodes
from ortops.progress import counting

_MAX_EMBEDDED_BYTES = 2_000_000_000  # protobuf stops at 2 GiB, and the graph needs room too
_SMALL_WEIGHT_BYTES = 1024  # below this, a weight stays in the model file


class Stage(NamedTuple):
    """Whatever is written into `model.parent` ends up in `destination.parent`."""

    model: Path
    destination: Path

    @property
    def scratch(self) -> Path:
        """A folder on the same disk, whose files are deleted."""
        return self.model.parents[1]

    def beside(self, name: str) -> "Stage":
        """For another model file of the same export."""
        return Stage(self.model.with_name(name), self.destination.with_name(name))

    def save(self, model: ir.Model, external_data: bool | None, inline: bool) -> onnx.ModelProto:
        """With `inline`, ai.ortops nodes give way to their bodies."""
        try:
            return self._save(model, external_data, inline)
        except OSError as error:  # numpy's gives only a count of bytes
            free = shutil.disk_usage(self.model.parent).free
            raise OSError(
                f"{self.destination} could not be written, with {free / 1e6:.0f} MB free: {error}"
            ) from error

    def _save(self, model: ir.Model, external_data: bool | None, inline: bool) -> onnx.ModelProto:
        weights = [value.const_value for value in model.graph.initializers.values() if value.const_value]
        too_large = sum(weight.nbytes for weight in weights) > _MAX_EMBEDDED_BYTES
        if too_large and external_data is False:
            raise ValueError(
                "external_data is False, and the weights are over the 2 GB that an ONNX file holds"
            )
        if too_large or external_data:
            advance = counting(sum(x.nbytes for x in weights if x.nbytes >= _SMALL_WEIGHT_BYTES), "B")

            def count(weight: ir.TensorProtocol, _: object) -> None:
                advance(weight.nbytes)

            ir.external_data.unload_from_model(
                model,
                self.model.parent,
                self._free_data_name(),
                size_threshold_bytes=_SMALL_WEIGHT_BYTES,
                callback=count,
            )
        else:
            ir.external_data.load_to_model(model)
        proto = attach_bodies(ir.to_proto(model))
        if inline and any(function.domain == _C.DOMAIN for function in proto.functions):
            proto = inlined(proto)
        if inline and (left := {n.op_type for n in walk_nodes(proto.graph.node) if n.domain == _C.DOMAIN}):
            task = (
                "sum over ranks"
                if "AllReduce" in left
                else f"draw the random numbers of {', '.join(sorted(left))}"
            )
            raise ValueError(f"fused is False, and standard ONNX cannot {task}")
        self.model.write_bytes(proto.SerializeToString())
        return proto

    def _free_data_name(self) -> str:
        """An earlier export keeps its weights until the new model file has replaced its own."""
        names = (f"{self.destination.name}{f'.{n}' if n else ''}.data" for n in itertools.count())
        return next(name for name in names if not self.destination.with_name(name).exists())


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """With each function's nodes in place of its calls."""
    steps = ir.passes.Sequential(
        passes.InlinePass(), passes.RemoveUnusedNodesPass(), passes.RemoveUnusedOpsetsPass()
    )
    parsed = ir.from_proto(model)
    # The inliner's time is quadratic in the nodes that share a name, as all nameless ones do.
    for function in parsed.functions.values():
        for index, node in enumerate(function):
            node.name = node.name or f"{function.name}.{index}"
    return ir.to_proto(steps(parsed).model)


def data_files_of(model: Path) -> list[Path]:
    """The weight files that an earlier export of this name reads."""
    pattern = re.escape(model.name) + r"(\.\d+)?\.data"
    candidates = [path for path in model.parent.iterdir() if re.fullmatch(pattern, path.name)]
    if not candidates or not model.exists():
        return []
    content = model.read_bytes()
    return [path for path in candidates if path.name.encode() in content]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _became(stage: Path, folder: Path) -> bool:
    """False if another export has just made the folder, as the other ranks of a mesh do."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        stage.rename(folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def _export_files(folder: Path) -> set[str]:
    manifest = formats.read_manifest(folder)
    return {formats.MANIFEST_FILE, *(Path(n).name for n in manifest.get("files", ()))} if manifest else set()


def _set_aside(folder: Path, names: Iterable[str], scratch: Path) -> None:
    """Gives the files a second set of names, all at once. `formats.whole_export` finds them."""
    scratch.mkdir()
    for name in names:
        try:
            os.link((folder / name).resolve(), scratch / name)
        except OSError:  # a file system without hard links
            _sync(shutil.copyfile(folder / name, scratch / name))
    _sync(scratch)
    scratch.rename(folder / formats.EARLIER_FOLDER)
    _sync(folder)


@contextmanager
def _keeping_whole(folder: Path, names: Iterable[str], scratch: Path) -> Iterator[None]:
    """The files belong together, and the block can only replace them one by one."""
    earlier, present = folder / formats.EARLIER_FOLDER, [name for name in names if (folder / name).is_file()]
    if present and not earlier.exists():
        _set_aside(folder, present, scratch / "aside")
    yield
    if earlier.exists():
        earlier.rename(scratch / "replaced")
        _sync(folder)


@contextmanager
def _replacing_export(folder: Path, names: set[str], scratch: Path) -> Iterator[None]:
    ours = _export_files(folder) | _export_files(folder / formats.EARLIER_FOLDER)
    if foreign := sorted(name for name in names - ours if (folder / name).exists()):
        raise FileExistsError(f"{folder} has {foreign}, which ortops did not write: choose another folder")
    with _keeping_whole(folder, ours, scratch):
        yield
        for name in ours - names:  # such as the tokenizer of another model
            (folder / name).unlink(missing_ok=True)


@contextmanager
def staged(destination: Path, together: Collection[str] = ()) -> Iterator[Stage]:
    """An error in the block, or a kill at any time, leaves the destination as it was.

    Without a manifest, `together` names the files that are read as one, from `formats.whole_export`.
    """
    if destination.is_dir():
        raise IsADirectoryError(f"{destination} is a folder, expected the name of a file such as model.onnx")
    folder = destination.absolute().parent
    nearest = next(parent for parent in (folder, *folder.parents) if parent.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file, so {destination} cannot be written")

    with tempfile.TemporaryDirectory(prefix=".ortops-partial-", dir=nearest) as temporary:
        stage = Path(temporary, "files")  # with the usual permissions, unlike its parent
        stage.mkdir()
        yield Stage(stage / destination.name, destination)

        # The manifest goes first, so that the next export knows what a killed one left. Models go last.
        files = sorted(
            stage.iterdir(),
            key=lambda p: (p.name != formats.MANIFEST_FILE, p.suffix == ".onnx", p.name == destination.name),
        )
        for path in files:
            _sync(path)
        if not folder.exists() and _became(stage, folder):
            return
        names = {path.name for path in files}
        with ExitStack() as stack:
            if formats.MANIFEST_FILE in names:
                stack.enter_context(_replacing_export(folder, names, Path(temporary)))
            elif together:
                stack.enter_context(_keeping_whole(folder, together, Path(temporary)))
            replaced = [path for path in data_files_of(destination) if path.name not in names]
            for path in files:
                path.replace(folder / path.name)
            _sync(folder)
            for path in replaced:
                path.unlink()
