"""Reads and checks a model's file. Only this module knows the onnx package."""

import graphlib
import os
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ...errors import AlgorithmError, ArgumentError, Error, listing
from ...files import as_path, read_text
from ...ir.expr import DType
from ...lang.algorithm.types import find_type
from ..graph.model import Array, Declared, Model, Node

_FIRST_OPSET = 9
_MOST_NODES = 100_000
_OWN_DOMAINS = ("", "ai.onnx")
_TYPES = ("to", "output_dtype")  # attributes that name one


def read_model(source: object) -> Model:
    """Reads a model with all of its nodes, whatever their operators."""
    source = getattr(source, "model_proto", source)  # of what `torch.onnx.export` returns
    path = None if isinstance(source, onnx.ModelProto | bytes | bytearray) else as_path(source, "a model")
    proto, title = _parse(source, path), str(path or "the model")
    versions = [entry.version for entry in proto.opset_import if entry.domain in _OWN_DOMAINS]
    if not (proto.graph.output and proto.opset_import):
        raise ArgumentError(f"{title} is damaged, or no ONNX model: it has no outputs, or no opset")
    if (opset := max(versions, default=_FIRST_OPSET)) < _FIRST_OPSET:
        raise AlgorithmError(
            f"{title} has opset {opset}; bring it to {_FIRST_OPSET} or later with onnx.version_converter"
        )
    if (count := len(proto.graph.node)) > _MOST_NODES:
        raise AlgorithmError(f"a model may have {_MOST_NODES:,} nodes, and {title} has {count:,}")
    reader, graph = _Reader(path, min(opset, onnx.defs.onnx_opset_version())), proto.graph
    constants = {_text(tensor.name): reader.array(tensor) for tensor in graph.initializer}
    constants |= {_text(sparse.values.name): reader.dense(sparse) for sparse in graph.sparse_initializer}
    inputs = tuple(_declared(value) for value in graph.input if _text(value.name) not in constants)
    outputs = tuple(_text(value.name) for value in graph.output)
    nodes = _in_order([reader.node(node) for node in graph.node], [*constants, *(one.name for one in inputs)], outputs)
    metadata = {_text(entry.key): _text(entry.value) for entry in proto.metadata_props}
    return Model(inputs, outputs, nodes, constants, metadata)


def _parse(source: Any, path: Path | None) -> Any:
    if isinstance(source, onnx.ModelProto):
        return source
    try:
        data = path.read_bytes() if path else bytes(source)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from None
    named = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower()) if path else None
    if path and named not in (None, "protobuf"):
        data = read_text(path, len(data)).encode()
    try:
        with warnings.catch_warnings(action="ignore"):  # that a text format is experimental
            return onnx.load_model_from_string(data, named or "protobuf")
    except Exception as error:  # each format has its own kinds
        cause = "it is a Git LFS pointer; run git lfs pull" if data.startswith(b"version https://git-lfs") else error
        raise ArgumentError(f"{path or 'the model'} is damaged, or no ONNX model: {str(cause)[:200]}") from None


def _text(value: str | bytes) -> str:
    """A string of the model's as text. Protobuf gives bytes for a string that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def _type(code: int, what: str) -> DType:
    try:
        return find_type(onnx.helper.tensor_dtype_to_np_dtype(code))
    except (KeyError, Error):
        name = onnx.TensorProto.DataType.Name(code) if code in onnx.TensorProto.DataType.values() else code
        raise AlgorithmError(f"{what} has the ONNX type {name}, which the language lacks") from None


def _declared(value: Any) -> Declared:
    tensor, name = value.type.tensor_type, _text(value.name)
    if not value.type.HasField("tensor_type"):
        raise AlgorithmError(f"input {name!r} is no tensor")
    shape = tuple(dim.dim_value if dim.dim_value > 0 else _text(dim.dim_param) or None for dim in tensor.shape.dim)
    return Declared(name, _type(tensor.elem_type, f"input {name!r}"), shape if tensor.HasField("shape") else None)


def _in_order(nodes: Sequence[Node], given: Collection[str], outputs: Sequence[str]) -> tuple[Node, ...]:
    makers: dict[str, Node | None] = dict.fromkeys(("", *given))
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in makers:
                raise AlgorithmError(f"the model is damaged: it defines {name!r} twice")
            makers[name] = node
    wanted = dict.fromkeys((*(name for node in nodes for name in node.inputs), *(name or "?" for name in outputs)))
    if missing := [repr(name) for name in wanted if name not in makers]:
        raise AlgorithmError(f"the model is damaged: nothing defines {listing(missing)}")
    behind = {node: [maker for name in node.inputs if (maker := makers[name])] for node in nodes}
    places = {node: n for n, node in enumerate(nodes)}
    if all(places[maker] < places[node] for node in nodes for maker in behind[node]):
        return tuple(nodes)
    try:
        return tuple(graphlib.TopologicalSorter(behind).static_order())
    except graphlib.CycleError as error:
        raise AlgorithmError(f"the model is damaged: {listing(error.args[1][1:])} read each other") from None


class _Reader:
    def __init__(self, path: Path | None, opset: int) -> None:
        self.path, self.opset = path, opset

    def node(self, proto: Any) -> Node:
        inputs, outputs = (tuple(map(_text, names)) for names in (proto.input, proto.output))
        name, operator = _text(proto.name) or next(iter(outputs), ""), _text(proto.op_type)
        if proto.domain not in _OWN_DOMAINS:
            return Node(name, f"{_text(proto.domain)}.{operator}", inputs, outputs, {}, self.opset)
        attributes: dict[str, Any] = {}
        node = Node(name, operator, inputs, outputs, attributes, self.opset)
        if onnx.defs.has(operator):
            with node.blamed():
                schema = self._checked(proto, node)
            attributes |= {
                name: self._attribute(known.default_value)
                for name, known in schema.attributes.items()
                if known.default_value.type
            }
            attributes |= {attribute.name: self._attribute(attribute) for attribute in proto.attribute}
            with node.blamed():
                codes = {
                    name: attributes[name]
                    for name in _TYPES
                    if attributes.get(name) or name in attributes.keys() & {"to"}
                }
                attributes |= {name: _type(code, "its result") for name, code in codes.items() if isinstance(code, int)}
        return node

    def _checked(self, proto: Any, node: Node) -> Any:
        """Returns the node's schema. The package's checker would copy all the weights, and look for files by itself."""
        if not onnx.defs.has(node.operator, self.opset):
            raise AlgorithmError(f"opset {self.opset} has no such operator")
        schema: Any = onnx.defs.get_schema(node.operator, self.opset)
        for what, names, least, most in (
            ("inputs", node.inputs, schema.min_input, schema.max_input),
            ("outputs", node.outputs, schema.min_output, schema.max_output),
        ):
            if not least <= len(names) <= most or not all(names[: len(names) if most > 99 else least]):
                raise AlgorithmError(f"it has {sum(map(bool, names))} {what}, which opset {self.opset} does not allow")
        for attribute in proto.attribute:
            known = schema.attributes.get(attribute.name)
            if known is None or int(known.type) != attribute.type or attribute.ref_attr_name:
                raise AlgorithmError(f"its attribute {attribute.name!r} is unknown to opset {self.opset}, or mistyped")
        given = {attribute.name for attribute in proto.attribute}
        if missing := [name for name, known in schema.attributes.items() if known.required and name not in given]:
            raise AlgorithmError(f"it lacks the attribute {listing(missing)}")
        return schema

    def _attribute(self, proto: Any) -> Any:
        value = onnx.helper.get_attribute_value(proto)
        if isinstance(value, onnx.TensorProto):
            return self.array(value)
        if isinstance(value, onnx.SparseTensorProto):
            return self.dense(value)
        return _text(value) if isinstance(value, bytes) else value

    def array(self, tensor: Any) -> Array:
        what = f"tensor {_text(tensor.name)!r}"
        dtype = _type(tensor.data_type, what)
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("a length is negative")
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return onnx.numpy_helper.to_array(tensor)
            return np.frombuffer(self._external(tensor, what), dtype).reshape(tuple(tensor.dims))
        except Error:
            raise
        except (ValueError, TypeError, OverflowError) as error:
            raise ArgumentError(f"{what}, of shape {tuple(tensor.dims)}, is damaged: {error}") from None

    def dense(self, sparse: Any) -> Array:
        values, places = self.array(sparse.values), self.array(sparse.indices)
        try:
            elements = np.zeros(tuple(sparse.dims), values.dtype)
            flat = places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), elements.shape)
            elements.flat[flat] = values
        except (ValueError, TypeError, IndexError, MemoryError) as error:
            raise ArgumentError(f"the sparse tensor {_text(sparse.values.name)!r} is damaged: {error}") from None
        return elements

    def _external(self, tensor: Any, what: str) -> bytes:
        entries = {entry.key: _text(entry.value) for entry in tensor.external_data}
        location = entries.get("location", "")
        if self.path is None:
            raise ArgumentError(f"{what} is kept in the file {location!r}; load the model by its path")
        # Where the model is a link, as in a download cache, the folder that it leads to is its own too.
        homes = (Path(os.path.realpath(self.path.parent)), Path(os.path.realpath(self.path)).parent)
        named = [Path(os.path.realpath(home / location.replace("\\", "/"))) for home in homes]
        path = next((path for path in named if os.path.exists(path)), named[0])
        if os.path.isabs(location) or not any(path.is_relative_to(home) for home in homes):
            raise ArgumentError(
                f"{what} is kept in {location!r}, outside the model's folder, and is not read from there"
            )
        if not os.path.isfile(path):
            raise ArgumentError(f"{what} is kept in {location!r}, and there is no such file beside {self.path}")
        start = int(entries.get("offset", 0))
        count = _type(tensor.data_type, what).itemsize * int(np.prod(tensor.dims, dtype=object))
        if start < 0 or start + count > path.stat().st_size or int(entries.get("length", count)) not in (0, count):
            raise ArgumentError(f"{path} is cut short or damaged: it lacks the {count} bytes of {what} at {start}")
        try:
            with open(path, "rb") as file:
                file.seek(start)
                return file.read(count)
        except OSError as error:
            raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from None
