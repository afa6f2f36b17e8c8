"""Writes a text's token ids as little-endian int32: make_tokens.py MODEL TEXT_FILE TOKEN_FILE"""

import sys
from pathlib import Path

from transformers import AutoTokenizer

model, text, tokens = sys.argv[1:] if len(sys.argv) == 4 else sys.exit(__doc__)
ids = AutoTokenizer.from_pretrained(model).encode(Path(text).read_text(encoding="utf-8"), verbose=False)
Path(tokens).write_bytes(b"".join(token.to_bytes(4, "little") for token in ids))
