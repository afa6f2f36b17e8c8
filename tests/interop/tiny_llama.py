"""Writes tiny Llama folders with no dependencies. llama.py checks the figures here against transformers."""

import json
import math
import random
import struct
from dataclasses import dataclass

BATCH, CONTEXT, STEPS, LR = 3, 6, 3, 0.01
FLAGS = ["--batch", BATCH, "--context", CONTEXT, "--steps", STEPS, "--lr", LR]
VOCABULARY, WIDTH, HIDDEN, LAYERS = 23, 24, 20, 2


def write_tokens(path, tokens):
    path.write_bytes(struct.pack(f"<{len(tokens)}i", *tokens))


def write_weights(path, tensors):
    """Takes a shape and values for each name, and stores them as bf16."""
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, (shape, values) in tensors.items():
        block = b"".join(struct.pack("<f", value)[2:] for value in values)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [len(data), len(data) + len(block)]}
        data += block
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


@dataclass
class TinyLlama:
    changes: dict
    # What transformers gives in f32: the loss and the gradient's norm of each step, and then the first batch's loss.
    expected: list

    @property
    def config(self):
        sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": HIDDEN}
        return {"model_type": "llama", "num_hidden_layers": LAYERS, "num_attention_heads": 6} | sizes | self.changes

    def shapes(self):
        config = self.config
        head = config.get("head_dim", WIDTH // 6)
        queries, keys = 6 * head, config["num_key_value_heads"] * head
        shapes = {"model.embed_tokens": [VOCABULARY, WIDTH], "model.norm": [WIDTH]}
        if not config.get("tie_word_embeddings"):
            shapes["lm_head"] = [VOCABULARY, WIDTH]
        layer = {
            "input_layernorm": [WIDTH],
            "self_attn.q_proj": [queries, WIDTH],
            "self_attn.k_proj": [keys, WIDTH],
            "self_attn.v_proj": [keys, WIDTH],
            "self_attn.o_proj": [WIDTH, queries],
            "post_attention_layernorm": [WIDTH],
            "mlp.gate_proj": [HIDDEN, WIDTH],
            "mlp.up_proj": [HIDDEN, WIDTH],
            "mlp.down_proj": [WIDTH, HIDDEN],
        }
        shapes |= {f"model.layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    def write(self, folder, more_shapes=None):
        """Makes the model's folder, with a token file in it. Returns the flags that train it."""
        # Of all that module's functions, only random() promises the same values in every version of Python.
        draw = random.Random(1).random
        tensors = {
            name: (shape, [(len(shape) == 1) + 0.6 * draw() - 0.3 for _ in range(math.prod(shape))])
            for name, shape in (self.shapes() | (more_shapes or {})).items()
        }
        folder.mkdir()
        write_weights(folder / "model.safetensors", tensors)
        (folder / "config.json").write_text(json.dumps(self.config))
        write_tokens(folder / "tokens", [(i * i + i // 3) % VOCABULARY for i in range(20)])
        return ["--model", folder, "--tokens", folder / "tokens", *FLAGS]


# As transformers 4 spells a config. The padding token is among the first batch's inputs.
TIED = TinyLlama(
    {
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
        "rope_theta": 30,
        "rope_scaling": None,
        "pad_token_id": 4,
        "torch_dtype": "bfloat16",
    },
    expected=[3.783436, 3.918592, 3.310048, 3.488917, 2.831756, 4.014879, 2.162802],
)
# As transformers 5 does.
UNTIED = TinyLlama(
    {
        "num_key_value_heads": 2,
        "head_dim": 6,
        "rms_norm_eps": 0.01,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
        "dtype": "bfloat16",
    },
    expected=[3.495192, 2.889833, 2.767171, 2.831924, 2.958726, 2.963175, 2.179836],
)
