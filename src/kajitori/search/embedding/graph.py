"""This module turns a BERT-style encoder, as its publisher released it, into one ONNX file with 8-bit weights.

The graph takes one text at a time. So it needs no padding, and a text's vector does not depend on its
neighbours in a batch, as it would with activations that are scaled together.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

Head = Literal["vector", "score"]
_CONTRIB = "com.microsoft"
_ROWS_AT_ONCE = 16_384


def convert(folder: Path, target: Path, head: Head, properties: dict[str, str]) -> Iterator[tuple[int, int]]:
    """Yields (steps done, steps in all). The file gets the `properties`."""
    config = json.loads((folder / "config.json").read_bytes())
    layers = config["num_hidden_layers"]
    graph = _Graph(folder / "model.safetensors", config)
    state = graph.embeddings()
    for number in range(layers):
        yield number + 1, layers + 2
        state = graph.layer(state, f"encoder.layer.{number}")
    model = graph.model(graph.head(state, head))
    helper.set_model_props(model, properties)
    target.write_bytes(model.SerializeToString())
    yield layers + 2, layers + 2


class _Graph:
    def __init__(self, weights: Path, config: dict[str, Any]) -> None:
        self._config, self._file = config, weights
        with weights.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._start = file.tell()
        self._tensors = {name.removeprefix("bert."): entry for name, entry in header.items()}
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []

    def embeddings(self) -> str:
        name = "embeddings.word_embeddings.weight"
        blocks = [
            _quantise(self._read(name, slice(row, row + _ROWS_AT_ONCE)), 127)
            for row in range(0, self._tensors[name]["shape"][0], _ROWS_AT_ONCE)
        ]
        table, scales = (np.concatenate(parts) for parts in zip(*blocks, strict=True))
        words = self._add("Cast", self._add("Gather", table, "ids"), to=TensorProto.FLOAT)
        words = self._add("Mul", words, self._add("Gather", scales, "ids"))
        # RoBERTa counts positions from after its padding token.
        first = 0 if self._config["model_type"] == "bert" else self._config["pad_token_id"] + 1
        places = self._read("embeddings.position_embeddings.weight")[first:]
        places_used = self._add("Slice", places, np.zeros(1, np.int64), self._add("Shape", "ids", start=1))
        kinds = self._add("Gather", self._read("embeddings.token_type_embeddings.weight"), "types")
        return self._norm(self._add("Add", words, kinds), places_used, "embeddings")

    def layer(self, state: str, name: str) -> str:
        parts = [self._dense(state, f"{name}.attention.self.{part}") for part in ("query", "key", "value")]
        heads = self._config["num_attention_heads"]
        mixed = self._add("MultiHeadAttention", *parts, domain=_CONTRIB, num_heads=heads)
        mixed = self._dense(mixed, f"{name}.attention.output.dense")
        state = self._norm(mixed, state, f"{name}.attention.output")
        inner = self._add("Gelu", self._dense(state, f"{name}.intermediate.dense"), domain=_CONTRIB)
        return self._norm(self._dense(inner, f"{name}.output.dense"), state, f"{name}.output")

    def head(self, state: str, head: Head) -> str:
        first = self._add("Gather", state, np.array(0, np.int64), axis=1)
        if head == "vector":
            return first
        pooled = self._add("Tanh", self._dense(first, "pooler.dense", exact=True))
        return self._dense(pooled, "classifier", exact=True)

    def model(self, output: str) -> onnx.ModelProto:
        inputs = [
            helper.make_tensor_value_info(n, TensorProto.INT64, [1, "tokens"]) for n in ("ids", "types")
        ]
        outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, [1, "width"])]
        return helper.make_model(
            helper.make_graph(self._nodes, "encoder", inputs, outputs, self._constants),
            opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(_CONTRIB, 1)],
            ir_version=8,
        )

    def _dense(self, state: str, name: str, *, exact: bool = False) -> str:
        weight, bias = self._read(f"{name}.weight"), self._read(f"{name}.bias")
        if exact:
            return self._add("Add", self._add("MatMul", state, weight.T), bias)
        # Seven bits, because AVX2 adds pairs of products in 16 bits and eight would overflow them.
        rows, scales = _quantise(weight, 63)
        zero = np.zeros(len(rows), np.int8)
        return self._add("DynamicQuantizeMatMul", state, rows.T, scales[:, 0], zero, bias, domain=_CONTRIB)

    def _norm(self, state: str, skipped: str, name: str) -> str:
        gain, bias = self._read(f"{name}.LayerNorm.weight"), self._read(f"{name}.LayerNorm.bias")
        total = self._add("Add", state, skipped)
        return self._add("LayerNormalization", total, gain, bias, epsilon=self._config["layer_norm_eps"])

    def _add(self, operator: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = f"n{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _constant(self, value: NDArray[Any]) -> str:
        name = f"c{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(value, name))
        return name

    def _read(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        entry = self._tensors[name]
        kind = {"F32": "<f4", "BF16": "<u2"}[entry["dtype"]]
        offset = self._start + entry["data_offsets"][0]
        values = np.array(np.memmap(self._file, kind, "r", offset, tuple(entry["shape"]))[rows])
        return (values.astype(np.uint32) << 16).view(np.float32) if kind == "<u2" else values


def _quantise(rows: NDArray[np.float32], top: int) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    scales = (np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-12) / top).astype(np.float32)
    return np.rint(rows / scales).astype(np.int8), scales
