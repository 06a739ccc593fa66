"""Reading and writing ONNX files, without loading weights and without losing what was there."""

import contextlib
import errno
import io
import os
import shutil
import tempfile
import types
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from .errors import ArgumentError, MissingFolderError
from .passes import serde
from .passes.opsets import ir_version
from .support.patching import always

# Protobuf stops at 2 GB; the graph itself needs some of that.
ONE_FILE_LIMIT = (1 << 31) - (64 << 20)
DTYPE_KEY = "torch_onnx_ext.dtype"
_INLINE_BYTES = 1024
_PARSE_ERRORS = (
    DecodeError,
    UnicodeDecodeError,
    json_format.ParseError,
    text_format.ParseError,
    onnx.parser.ParseError,
    ir.serde.SerdeError,
)


def as_model(graph: ir.Graph, opset: int, domains: Mapping[str, int]) -> ir.Model:
    used = {node.domain for node in graph.all_nodes()} - {""}
    graph.opset_imports.update(
        {"": opset} | {domain: domains.get(domain, 1) for domain in sorted(used)}
    )
    return ir.Model(graph, ir_version=ir_version(opset), producer_name="torch_onnx_ext")


def weight_bytes(model: ir.Model) -> int:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return sum(value.const_value.nbytes for value in values if value.const_value is not None)


def write(model: ir.Model, path: str, external: bool) -> str:
    """Always in the binary format. The data file, if there is one, is named after the model's."""
    if external or weight_bytes(model) > ONE_FILE_LIMIT:
        _write_with_data_file(model, path)
    else:
        with open(path, "wb") as file:
            # Given a descriptor, numpy writes by itself and hides why a write failed.
            sink = types.SimpleNamespace(write=file.write)
            for piece in _pieces(model):
                file.write(piece) if isinstance(piece, bytes) else piece.tofile(sink)
    return path


def _write_with_data_file(model: ir.Model, path: str) -> None:
    data, ends = Path(f"{path}.data"), [0]
    ir.save(
        model,
        path,
        "protobuf",
        data.name,
        size_threshold_bytes=_INLINE_BYTES,
        callback=lambda tensor, info: ends.append(info.offset + tensor.nbytes),
    )
    if not max(ends):
        data.unlink(missing_ok=True)
    elif data.stat().st_size < max(ends):  # numpy does not report a failure of its last flush
        raise OSError(errno.ENOSPC, f"only a part of {data.name} could be written")
    if serde.restore_map_types(proto := onnx.load(path, "protobuf", load_external_data=False)):
        Path(path).write_bytes(proto.SerializeToString())


def _pieces(model: ir.Model) -> list[Any]:
    """The model's protobuf encoding, as bytes between the large tensors, which stay unread."""
    large: dict[str, Any] = {
        name: value.const_value
        for name, value in model.graph.initializers.items()
        if (tensor := value.const_value) is not None
        and tensor.dtype != ir.DataType.STRING
        and tensor.nbytes > _INLINE_BYTES
    }
    try:
        for name, tensor in large.items():
            model.graph.initializers[name].const_value = _stand_in(tensor, name)
        proto = serde.serialize_model(model)
    finally:
        for name, tensor in large.items():
            model.graph.initializers[name].const_value = tensor
    weights: list[Any] = []
    for entry in proto.graph.initializer:
        data = []
        if entry.name in large:
            entry.ClearField("external_data")
            entry.ClearField("data_location")
            data = _field(entry.RAW_DATA_FIELD_NUMBER, [large[entry.name]])
        weights += _field(proto.graph.INITIALIZER_FIELD_NUMBER, [entry.SerializeToString(), *data])
    proto.graph.ClearField("initializer")
    graph = _field(proto.GRAPH_FIELD_NUMBER, [proto.graph.SerializeToString(), *weights])
    proto.ClearField("graph")
    return [proto.SerializeToString(), *graph]


def _stand_in(tensor: Any, name: str) -> ir.ExternalTensor:
    described = {"doc_string": tensor.doc_string, "metadata_props": tensor.metadata_props}
    return ir.ExternalTensor(
        "unwritten", 0, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=name, **described
    )


def _field(number: int, pieces: list[Any]) -> list[Any]:
    """A length-delimited field: its tag and its length as varints, then the pieces."""
    length = sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)
    header = bytearray()
    for value in (number << 3 | 2, length):
        while value > 0x7F:
            header.append(value & 0x7F | 0x80)
            value >>= 7
        header.append(value)
    return [bytes(header), *pieces]


def check_destination(f: Any) -> None:
    if isinstance(f, io.TextIOBase) or isinstance(f, io.IOBase) and (f.closed or not f.writable()):
        raise ArgumentError("the file object f must be open for writing bytes, as with mode 'wb'")
    if f is None or hasattr(f, "write"):
        return
    if not isinstance(f, str | bytes | os.PathLike):
        raise ArgumentError(
            f"f must be a path, a binary file object or None, not {type(f).__name__}"
        )
    path = Path(os.fsdecode(f))
    if path.is_dir():
        raise ArgumentError(f"{path} is a folder; give the name of a file")
    if not path.parent.is_dir():
        raise MissingFolderError(f"the folder {path.parent} does not exist")


def _get_format(f: Any) -> str:
    """The serialization format that ``onnx.save`` would choose for a path or a file object."""
    name = f if isinstance(f, str | os.PathLike) else getattr(f, "name", None)
    suffix = Path(name).suffix if isinstance(name, str | os.PathLike) else ""
    return onnx.serialization.registry.get_format_from_file_extension(suffix) or "protobuf"


class Staging:
    """A directory beside the destination, whose files replace the old ones only when all is well.

    The file at ``path`` is binary until it is published, since onnxruntime reads no other format.
    """

    def __init__(self, directory: str, destination: Any) -> None:
        self.destination = destination
        self.path = os.path.join(
            directory, destination.name if isinstance(destination, Path) else "model.onnx"
        )

    def publish(self) -> None:
        if self.destination is None:
            return
        if (file_format := _get_format(self.destination)) != "protobuf":
            proto = onnx.load(self.path, "protobuf", load_external_data=False)
            onnx.save(proto, self.path, file_format)
        has_data = os.path.exists(f"{self.path}.data")
        if isinstance(self.destination, Path):
            _replace_files(_plan_moves(Path(self.path), self.destination, has_data))
        elif has_data:
            raise ArgumentError(
                "a model over 2 GB needs a path, so that its data file can go beside it"
            )
        else:
            with open(self.path, "rb") as source:
                shutil.copyfileobj(source, self.destination)


def _plan_moves(source: Path, destination: Path, has_data: bool) -> list[tuple[Path, Path]]:
    """``(source, target)`` for the data file, if there is one, and then for the model."""
    target = Path(os.path.realpath(destination))
    if not has_data:
        return [(source, target)]
    data_path = Path(f"{destination}.data")
    if data_path.exists() and not data_path.is_file():
        raise ArgumentError(f"cannot write the data file {data_path}: it exists and is not a file")
    # A model names its data file, so links are followed only if the pair is valid at both ends.
    # Otherwise the links themselves are replaced, and the model that they led to stays intact.
    if Path(os.path.realpath(data_path)) != target.with_name(data_path.name):
        target = destination
    return [(Path(f"{source}.data"), target.with_name(data_path.name)), (source, target)]


def _replace_files(moves: list[tuple[Path, Path]]) -> None:
    """All or none. The targets share a directory, and the model is the last of them."""
    model_path = moves[-1][1]
    with _make_temporary_directory(model_path.parent) as directory:
        # The sources may be on another file system, from which a move is not atomic.
        new_paths = {target: directory / f"new{i}" for i, (_, target) in enumerate(moves)}
        for source, target in moves:
            shutil.move(source, new_paths[target])
            if (previous := target if target.exists() else model_path).exists():
                shutil.copymode(previous, new_paths[target])
        # A pair is removed model first, so that no reader sees a model with another's weights.
        removed = list(new_paths)[::-1] if len(moves) > 1 else []
        old_paths = {target: directory / f"old{i}" for i, target in enumerate(removed)}
        try:
            for target, old_path in old_paths.items():
                if os.path.lexists(target):
                    os.replace(target, old_path)
            for target, new_path in new_paths.items():
                os.replace(new_path, target)
        except BaseException:
            for target in reversed(old_paths) if new_paths[model_path].exists() else ():
                if os.path.lexists(old_paths[target]):
                    os.replace(old_paths[target], target)
                elif not new_paths[target].exists():
                    target.unlink()
            raise


@contextlib.contextmanager
def _make_temporary_directory(parent: Path) -> Iterator[Path]:
    # Named before it is made, so that there is no moment at which Ctrl-C would leave it behind.
    directory = parent.absolute() / f".onnx-{uuid.uuid4().hex[:12]}"
    with always(lambda: shutil.rmtree(directory, ignore_errors=True)):
        directory.mkdir(0o700)
        yield directory


@contextlib.contextmanager
def staged(f: Any) -> Iterator[Staging]:
    if f is None or hasattr(f, "write"):
        with tempfile.TemporaryDirectory() as folder:
            yield Staging(folder, f)
        return
    path = Path(os.fsdecode(f))
    if path.exists() and not path.is_file():  # a pipe or a device is written to, never replaced
        with path.open("wb") as stream, staged(stream) as staging:
            yield staging
        return
    with _make_temporary_directory(path.parent) as directory:
        yield Staging(str(directory), path)


def load(path: str | os.PathLike[str]) -> ir.Model:
    """Weights in a data file stay there. Raises ValueError or OSError with the cause."""
    try:
        proto = onnx.load(path, _get_format(path), load_external_data=False)
        model = serde.deserialize_model(proto)
    except _PARSE_ERRORS as error:
        raise ValueError(f"{path} is truncated or is not an ONNX file") from error
    if not model.ir_version or not model.opset_imports or not model.graph.outputs:
        raise ValueError(f"{path} is empty, truncated or not an ONNX file")
    folder = Path(path).absolute().parent
    for tensor in _external_tensors(model):
        data = Path(os.path.normpath(folder / tensor.location))
        # A link may lead elsewhere only if the model is itself one, as in a download cache.
        real_folder = Path(path).resolve().parent
        if not data.is_relative_to(os.path.normpath(folder)) or not data.resolve().is_relative_to(
            real_folder
        ):
            raise ValueError(f"{path} points to data outside its folder: {tensor.location}")
        if not data.is_file():
            raise ValueError(f"{path} needs the data file {tensor.location}, which is missing")
        if (tensor.offset or 0) + tensor.nbytes > data.stat().st_size:
            raise ValueError(f"the data file {tensor.location} of {path} is truncated")
        tensor.base_dir = folder
    return model


def _external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    graphs: list[Any] = [model.graph, *model.functions.values()]
    nodes = [node for graph in graphs for node in graph.all_nodes()]
    tensors = [
        a.value
        for node in nodes
        for a in node.attributes.values()
        if a.type == ir.AttributeType.TENSOR
    ]
    tensors += [
        value.const_value for graph in model.graphs() for value in graph.initializers.values()
    ]
    return (tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor))


def has_external_data(model: ir.Model) -> bool:
    return next(_external_tensors(model), None) is not None
