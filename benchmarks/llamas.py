"""Arguments of `LlamaConfig` for the sizes that are measured."""

LLAMA_100M = {"hidden_size": 768, "intermediate_size": 1792, "num_hidden_layers": 8, "num_attention_heads": 12}
LLAMA_400M = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 20, "num_attention_heads": 16}
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 20, "num_key_value_heads": 4}
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
