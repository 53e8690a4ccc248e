"""BERT with low-rank adapters, for `private_minilm.py`.

Its parameters have the names that `transformers` gives them, so a checkpoint loads as it is.
"""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import fastgrad as fg
from fastgrad import nn

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class Embeddings(nn.Module):
    def __init__(self, config: dict) -> None:
        width = config["hidden_size"]
        self.word_embeddings = nn.Embedding(config["vocab_size"], width, config["pad_token_id"])
        self.position_embeddings = nn.Embedding(config["max_position_embeddings"], width)
        self.token_type_embeddings = nn.Embedding(config["type_vocab_size"], width)
        self.LayerNorm = nn.LayerNorm(width, config["layer_norm_eps"])

    def forward(self, ids: np.ndarray) -> fg.Tensor:
        positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
        words = self.word_embeddings(ids) + self.token_type_embeddings(np.zeros_like(ids))
        return self.LayerNorm(words + self.position_embeddings(positions))


class Residual(nn.Module):
    def __init__(self, inputs: int, config: dict) -> None:
        self.dense = nn.Linear(inputs, config["hidden_size"])
        self.LayerNorm = nn.LayerNorm(config["hidden_size"], config["layer_norm_eps"])

    def forward(self, x: fg.Tensor, skipped: fg.Tensor) -> fg.Tensor:
        return self.LayerNorm(self.dense(x) + skipped)


class Attention(nn.Module):
    def __init__(self, config: dict) -> None:
        width, self.heads = config["hidden_size"], config["num_attention_heads"]
        self.self = nn.ModuleDict({n: nn.Linear(width, width) for n in ("query", "key", "value")})
        self.output = Residual(width, config)

    def forward(self, x: fg.Tensor, mask: np.ndarray) -> fg.Tensor:
        shape = (*mask.shape, self.heads, -1)
        heads = (linear(x).reshape(shape).swapaxes(1, 2) for linear in self.self.values())
        mixed = nn.functional.scaled_dot_product_attention(*heads, mask[:, None, None])
        return self.output(mixed.swapaxes(1, 2).reshape(x.shape), x)


class Layer(nn.Module):
    def __init__(self, config: dict) -> None:
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.attention = Attention(config)
        self.intermediate = nn.ModuleDict({"dense": nn.Linear(width, inner)})
        self.output = Residual(inner, config)

    def forward(self, x: fg.Tensor, mask: np.ndarray) -> fg.Tensor:
        x = self.attention(x, mask)
        return self.output(nn.functional.gelu(self.intermediate["dense"](x)), x)


def through(layers: nn.ModuleList, x: fg.Tensor, mask: np.ndarray) -> fg.Tensor:
    for layer in layers:
        x = layer(x, mask)
    return x


class Bert(nn.Module):
    """Gives each token's last hidden state. `mask` is False at padding. There is no dropout."""

    def __init__(self, config: dict) -> None:
        self.width = config["hidden_size"]
        self.embeddings = Embeddings(config)
        layers = nn.ModuleList(Layer(config) for _ in range(config["num_hidden_layers"]))
        self.encoder = nn.ModuleDict({"layer": layers})

    def forward(self, ids: np.ndarray, mask: np.ndarray) -> fg.Tensor:
        return through(self.encoder["layer"], self.embeddings(ids), mask)


class LoRA(nn.Module):
    """A linear layer plus a product of low rank, which starts at zero (Hu et al., 2021)."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        self.up.weight.data[...] = 0

    def forward(self, x: fg.Tensor) -> fg.Tensor:
        return self.base(x) + self.up(self.down(x))


class Classifier(nn.Module):
    """A linear head, which starts at zero, on the mean of the tokens' last states.

    It runs BERT in two parts, so that what is frozen below the `top` layers need run only once.
    """

    def __init__(self, bert: Bert, classes: int, top: int) -> None:
        self.bert, self.top, self.head = bert, top, nn.Linear(bert.width, classes)
        for parameter in self.head.parameters():
            parameter.data[...] = 0

    def add_adapters(self, rank: int) -> None:
        """Freeze BERT, and give its top layers adapters on their queries and values."""
        self.bert.requires_grad_(False)
        for layer in self.bert.encoder["layer"][-self.top :]:
            linears = layer.attention.self
            linears.update({name: LoRA(linears[name], rank) for name in ("query", "value")})

    def lower(self, ids: np.ndarray, mask: np.ndarray) -> fg.Tensor:
        """Return the states that enter the top layers."""
        return through(self.bert.encoder["layer"][: -self.top], self.bert.embeddings(ids), mask)

    def upper(self, states: fg.Tensor, mask: np.ndarray) -> fg.Tensor:
        """Return the logits."""
        states = through(self.bert.encoder["layer"][-self.top :], states, mask)
        weights = (mask / mask.sum(1, keepdims=True)).astype(np.float32)
        return self.head((weights[:, None] @ states)[:, 0])


def pretrained() -> Bert:
    """Return MiniLM, which is downloaded from the Hugging Face Hub the first time."""
    bert = Bert(json.loads(Path(hf_hub_download(NAME, "config.json")).read_text()))
    state = fg.load(hf_hub_download(NAME, "model.safetensors"))
    unused = "pooler.", "embeddings.position_ids"
    bert.load_state_dict({key: t for key, t in state.items() if not key.startswith(unused)})
    return bert
