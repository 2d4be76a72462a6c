"""Embedding chunks with a model of Hugging Face's transformers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchkit._core._checks import whole_number
from batchkit._core._errors import SourceError, require
from batchkit._core._tensors import Array

from ._embedding import listed


class HuggingFaceEncoder:
    """Embeds a chunk of text as the mean of a model's last layer over its tokens.

    ``model`` is a name on the Hugging Face Hub or a folder. It runs in torch on ``device``, on
    ``batch_size`` chunks at a time. Padding takes no part in the mean; special tokens do.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = "sentence-transformers/all-MiniLM-L6-v2",
        *,
        device: Any = "cpu",
        batch_size: int = 128,
    ) -> None:
        name = os.path.expanduser(model)
        self._name = os.path.abspath(name) if os.path.isdir(name) else name
        self._batch_size = whole_number("batch_size", batch_size, 1)
        require("torch", "HuggingFaceEncoder")
        transformers = require("transformers", "HuggingFaceEncoder")
        try:
            # A saved index names its model, and opening one must not run code.
            whole = transformers.AutoModel.from_pretrained(name, trust_remote_code=False)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as cause:
            raise SourceError(
                f"the model {name!r} cannot be loaded: {cause}\n"
                "Pass a name on the Hugging Face Hub, or a folder that holds a model."
            ) from cause
        # Where its files are missing, transformers makes one for which every word is unknown.
        if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):
            raise SourceError(
                f"the model {name!r} has no tokenizer with a vocabulary.\n"
                "Save its tokenizer in the same folder, with tokenizer.save_pretrained."
            )
        self._tokenizer = tokenizer
        self._model = (whole.get_encoder() if whole.config.is_encoder_decoder else whole).to(device)
        self._dim = whole.config.hidden_size
        positions = getattr(whole.config, "max_position_embeddings", None) or 0
        self._limit = tokenizer.model_max_length
        if positions > 0:
            self._limit = min(self._limit, positions)

    def __repr__(self) -> str:
        return f"HuggingFaceEncoder({self._name!r})"

    def __call__(self, chunks: Sequence[str]) -> Array:
        """A float32 row for each chunk. One that has no tokens gives zeros."""
        tokens = self._tokens(listed(chunks))
        vectors = np.zeros((len(tokens), self._dim), np.float32)
        rows = sorted(
            (row for row, ids in enumerate(tokens) if ids), key=lambda row: len(tokens[row])
        )
        for at in range(0, len(rows), self._batch_size):
            batch = rows[at : at + self._batch_size]
            vectors[batch] = self._means([tokens[row] for row in batch])
        return vectors

    def _tokens(self, chunks: list[Any]) -> list[list[int]]:
        if not all(isinstance(chunk, str) for chunk in chunks):
            raise TypeError(
                "HuggingFaceEncoder embeds text, not token ids. Decode them with the tokenizer "
                "that made them: embed=lambda chunks: encoder(tokenizer.batch_decode(chunks))."
            )
        # Tokenizers refuse lone surrogates.
        texts = [chunk.encode(errors="replace").decode() for chunk in chunks]
        tokens: list[list[int]] = self._tokenizer(texts, verbose=False).input_ids if texts else []
        for chunk, ids in zip(chunks, tokens):
            if len(ids) > self._limit:
                raise ValueError(
                    f"the chunk {chunk!r:.80} has {len(ids)} tokens, but {self._name} takes "
                    f"{self._limit}. Use a smaller chunk_len."
                )
        return tokens

    def _means(self, tokens: list[list[int]]) -> Array:
        import torch

        # Padded here, since some tokenizers pad on the left and some have no token for it.
        width, pad = max(map(len, tokens)), self._tokenizer.pad_token_id or 0
        device = self._model.device
        ids = torch.tensor([row + [pad] * (width - len(row)) for row in tokens], device=device)
        lengths = torch.tensor(list(map(len, tokens)), device=device)[:, None]
        mask = torch.arange(width, device=device) < lengths
        with torch.inference_mode():
            states = self._model(input_ids=ids, attention_mask=mask.long()).last_hidden_state
            sums = states.float().masked_fill(~mask[..., None], 0).sum(1)
        means: Array = (sums / lengths).numpy(force=True)
        return means
