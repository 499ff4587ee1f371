"""This module turns a Llama-shaped checkpoint in safetensors into a 4-bit GGUF file, a slice at a time."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Quant
from numpy.typing import NDArray

from kajitori.core.errors import ModelError

# Small enough to stay in the processor's cache through the quantiser's several passes.
SLICE_WEIGHTS = 1 << 18
_FAMILIES = {
    "smollm3": (gguf.MODEL_ARCH.SMOLLM3, "smaug-bpe"),
    "llama": (gguf.MODEL_ARCH.LLAMA, "smollm"),
}
_DTYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}


@dataclass(frozen=True, slots=True)
class _Tensor:
    name: str
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def quant(self) -> Quant:
        if len(self.shape) == 1:
            return Quant.F32
        return Quant.Q8_0 if self.name in ("token_embd.weight", "output.weight") else Quant.Q4_0


def convert(folder: Path, target: Path) -> Iterator[tuple[int, int]]:
    """Writes `target` as it is iterated, yielding tensors done and in all, so a caller can stop between."""
    config = _json(folder / "config.json")
    if config["model_type"] not in _FAMILIES:
        raise ModelError(f"Cannot convert a model of type {config['model_type']!r}. Use a GGUF file of it.")
    architecture, pre_tokenizer = _FAMILIES[config["model_type"]]
    tensors = list(_tensors(folder, gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])))
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])
    try:
        _describe(writer, config)
        _add_tokenizer(writer, folder, config, pre_tokenizer)
        for tensor in tensors:
            size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, tensor.quant))
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, tensor.quant)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # The library writes a tensor only whole, and the embeddings alone are a gigabyte as floats.
    with target.open("ab") as output:
        for done, tensor in enumerate(tensors):
            output.write(bytes(-output.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            for rows in _slices(tensor, config):
                output.write(gguf.quantize(rows, tensor.quant).tobytes())
                yield done, len(tensors)
        output.write(bytes(-output.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
        output.flush()
        os.fsync(output.fileno())
    yield len(tensors), len(tensors)


def _json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def _tensors(folder: Path, names: gguf.TensorNameMap) -> Iterator[_Tensor]:
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for source, entry in header.items():
            name = names.get_name(source, try_suffixes=(".weight",))
            if name is None or entry["dtype"] not in _DTYPES:
                raise ModelError(f"Cannot convert the tensor {source} ({entry['dtype']}) in {path}.")
            offset = 8 + length + entry["data_offsets"][0]
            yield _Tensor(name, path, offset, entry["dtype"], tuple(entry["shape"]))


def _slices(tensor: _Tensor, config: dict[str, Any]) -> Iterator[NDArray[np.float32]]:
    width = tensor.shape[-1]
    height = math.prod(tensor.shape[:-1])
    rotary = tensor.name.endswith(("attn_q.weight", "attn_k.weight"))
    head = config["hidden_size"] // config["num_attention_heads"]
    step = head if rotary else max(1, SLICE_WEIGHTS // width)
    dtype = np.dtype(_DTYPES[tensor.dtype])
    with tensor.file.open("rb") as file:
        file.seek(tensor.offset)
        for start in range(0, height, step):
            raw = np.frombuffer(file.read(min(step, height - start) * width * dtype.itemsize), dtype)
            if tensor.dtype == "BF16":  # the upper half of a float32
                raw = (raw.astype(np.uint32) << 16).view(np.float32)
            if rotary:  # llama.cpp rotates adjacent pairs, where transformers pairs a head's two halves
                raw = raw.reshape(2, head // 2, width).swapaxes(0, 1)
            yield raw.astype(np.float32, copy=False).reshape(-1, width)


def _describe(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_vocab_size(config["vocab_size"])


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any], pre_tokenizer: str) -> None:
    tokenizer = _json(folder / "tokenizer.json")
    tokens = [f"[PAD{index}]" for index in range(config["vocab_size"])]
    types = [gguf.TokenType.UNUSED] * len(tokens)
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index], types[index] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"]
        types[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    settings = folder / "tokenizer_config.json"
    if settings.exists() and (template := _json(settings).get("chat_template")):
        writer.add_chat_template(template)
