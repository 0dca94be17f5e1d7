"""The demo model's shape."""

from jgdn.model.config import ModelConfig, interleave_layers
from scripts.demo.corpus import VOCAB

CONFIG = ModelConfig(
    vocab_size=VOCAB,
    hidden_size=256,
    intermediate_size=1024,
    layer_types=interleave_layers(4),
    num_attention_heads=2,
    num_key_value_heads=1,
    linear_num_key_heads=2,
    linear_num_value_heads=2,
    max_position_embeddings=32768,
    tie_word_embeddings=True,
)
