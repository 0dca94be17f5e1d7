"""transformers on the same card: the same shape, with random bf16 weights made on the device."""

import dataclasses
import time

from jgdn.model.config import ModelConfig


def transformers_seconds(config: ModelConfig, prompt_tokens: int) -> tuple[float, float]:
    """The time to read a prompt, and of a decode step after it."""
    import torch
    import transformers

    kind = transformers.Qwen3_5MoeTextConfig if config.num_experts else transformers.Qwen3_5TextConfig
    known = kind().to_dict()
    shape = {name: value for name, value in dataclasses.asdict(config).items() if name in known}
    shape |= {"num_hidden_layers": config.num_hidden_layers, "layer_types": list(config.layer_types)}
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(kind(**shape), dtype=torch.bfloat16).eval()

    @torch.inference_mode()
    def timed(length: int, cache: object = None) -> tuple[float, object]:
        ids = torch.randint(config.vocab_size, (1, length), device="cuda")
        torch.cuda.synchronize()
        start = time.perf_counter()
        output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        torch.cuda.synchronize()
        return time.perf_counter() - start, output.past_key_values

    timed(prompt_tokens)
    prefill, cache = timed(prompt_tokens)
    return prefill, sorted(timed(1, cache)[0] for _ in range(11))[5]
