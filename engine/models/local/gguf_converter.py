"""Conversion of a SmolLM2 or SmolLM3 checkpoint (the Llama layout, in safetensors) to quantized GGUF, without torch."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import gguf
import msgspec
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from huggingface_hub.utils.tqdm import tqdm
from numpy.typing import NDArray

from engine.language.errors import UsageError
from engine.language.values import Json

QUANTIZATIONS = ("Q8_0", "Q4_0")
_CHAT_TEMPLATE_FILE = "chat_template.jinja"
# llama.cpp's name for a tokenizer, by the checkpoint's `model_type` and its sequence of pre-tokenizers.
_PRE_TOKENIZERS = frozendict(
    {("llama", "Digits", "ByteLevel"): "smollm", ("smollm3", "Split", "ByteLevel"): "smaug-bpe"}
)


class GgufConverter:
    """Converts the checkpoint in `repository`, whose `filenames` `download_file` fetches.

    The constructor reads only the configuration files, so that it raises `UsageError` for an unsupported architecture
    before any weights are downloaded.
    """

    def __init__(
        self, repository: str, filenames: Collection[str], download_file: Callable[[str], Path], quantization: str
    ) -> None:
        if quantization not in QUANTIZATIONS:
            raise UsageError(f"cannot convert {repository} to {quantization}: select {' or '.join(QUANTIZATIONS)}")
        self._repository = repository
        self._quantization = quantization
        self._config = _read_json(download_file("config.json"))
        self._architecture = self._config.get("model_type")
        is_supported = any(self._architecture == architecture for architecture, *_ in _PRE_TOKENIZERS)
        self._require_supported(is_supported and not self._config.get("rope_scaling"))
        self._tokenizer = _read_json(download_file("tokenizer.json"))
        pre_tokenizers = (self._tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
        self._tokenizer_key = (self._architecture, *(step["type"] for step in pre_tokenizers))
        self._require_supported(self._tokenizer_key in _PRE_TOKENIZERS)
        if _CHAT_TEMPLATE_FILE in filenames:
            self._chat_template = download_file(_CHAT_TEMPLATE_FILE).read_text(encoding="utf-8")
        else:
            self._chat_template = _read_json(download_file("tokenizer_config.json")).get("chat_template")

    def convert_shards(self, shards: list[Path], output_path: Path) -> Path:
        """Write the safetensors `shards` as one GGUF file, and return `output_path`."""
        self._require_supported(bool(shards))
        tensors = {name: tensor for shard in shards for name, tensor in SafetensorsLocal(shard).tensors.items()}
        writer = gguf.GGUFWriter(output_path, self._architecture)
        self._add_model_metadata(writer)
        self._add_tokenizer_metadata(writer)
        self._add_tensor_table(writer, tensors)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        progress = tqdm(tensors.items(), desc="Converting", unit="tensor", disable=None)  # type: ignore[no-untyped-call]
        for name, tensor in progress:
            values = self._permute_rotary_weights(name, _load_as_float32(tensor))
            writer.write_tensor_data(gguf.quantize(values, self._select_tensor_type(name, tensor)))
        writer.close()
        return output_path

    def _require_supported(self, is_supported: bool) -> None:
        if not is_supported:
            raise UsageError(
                f"{self._repository} has no GGUF file, and only SmolLM2 and SmolLM3 models can be converted:"
                " select a GGUF repository, as in `local:ORG/REPO-GGUF`"
            )

    def _add_model_metadata(self, writer: gguf.GGUFWriter) -> None:
        config = self._config
        writer.add_name(self._repository)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{self._quantization}"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config["rope_theta"])

    def _add_tokenizer_metadata(self, writer: gguf.GGUFWriter) -> None:
        model = self._tokenizer["model"]
        added_tokens = self._tokenizer["added_tokens"]
        token_ids = model["vocab"] | {token["content"]: token["id"] for token in added_tokens}
        special_tokens = {token["content"] for token in added_tokens if token["special"]}
        tokens = sorted(token_ids, key=token_ids.get)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_PRE_TOKENIZERS[self._tokenizer_key])
        writer.add_token_list(tokens)
        writer.add_token_types(
            [gguf.TokenType.CONTROL if token in special_tokens else gguf.TokenType.NORMAL for token in tokens]
        )
        writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]])
        writer.add_bos_token_id(self._config["bos_token_id"])
        writer.add_eos_token_id(self._config["eos_token_id"])
        writer.add_add_bos_token(False)
        if self._chat_template:
            writer.add_chat_template(self._chat_template)

    def _add_tensor_table(self, writer: gguf.GGUFWriter, tensors: dict[str, LocalTensor]) -> None:
        """Add the table that precedes the tensor data, so that only one tensor at a time has to be in memory."""
        name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self._config["num_hidden_layers"])
        for name, tensor in tensors.items():
            quantization = self._select_tensor_type(name, tensor)
            byte_count = int(np.prod(gguf.quant_shape_to_byte_shape(tensor.shape, quantization)))
            gguf_name = name_map.get_name(name, try_suffixes=(".weight", ".bias")) or name
            writer.add_tensor_info(gguf_name, tensor.shape, np.dtype(np.float32), byte_count, raw_dtype=quantization)

    def _select_tensor_type(self, name: str, tensor: LocalTensor) -> gguf.GGMLQuantizationType:
        if len(tensor.shape) != 2:
            return gguf.GGMLQuantizationType.F32
        # The embeddings are also the output layer, which loses the most accuracy at 4 bits.
        return gguf.GGMLQuantizationType["Q8_0" if "embed_tokens" in name else self._quantization]

    def _permute_rotary_weights(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        """Permute Q and K weights: llama.cpp rotates adjacent pairs of a head, but the checkpoint pairs its halves."""
        if ".q_proj." not in name and ".k_proj." not in name:
            return values
        head_count = self._config["num_attention_heads" if ".q_proj." in name else "num_key_value_heads"]
        return values.reshape(head_count, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def _read_json(path: Path) -> Json:
    return msgspec.json.decode(path.read_bytes())


def _load_as_float32(tensor: LocalTensor) -> NDArray[Any]:
    raw_bytes = np.asarray(tensor.mmap_bytes())
    return gguf.dequantize(raw_bytes, gguf.GGMLQuantizationType[tensor.dtype]).reshape(tensor.shape)
