"""cuBLAS's bare products, through PyTorch."""

from scripts.bench.timing import torch_seconds

COPIES = 4  # of each matrix, so that none is still in the L2 cache when its turn comes again


def cublas_seconds(tokens: int, rows: int, width: int) -> dict[str, float | None]:
    """By the peer's name. The FP8 product has a single scale a tensor, which is less work than ours."""
    names = "cuBLAS bf16", "cuBLAS FP8"
    try:
        import torch
    except ImportError:
        return dict.fromkeys(names)
    if not torch.cuda.is_available():
        return dict.fromkeys(names)
    x = torch.randn(tokens, width, dtype=torch.bfloat16, device="cuda")
    ws = [torch.randn(rows, width, dtype=torch.bfloat16, device="cuda") for _ in range(COPIES)]
    x8, *ws8 = (array.to(torch.float8_e4m3fn) for array in (x, *ws))
    one = torch.ones((), device="cuda")
    calls = (
        lambda: [x @ w.T for w in ws],
        lambda: [torch._scaled_mm(x8, w.T, one, one, out_dtype=torch.bfloat16) for w in ws8],
    )
    return {name: torch_seconds(call, repeats=3) / COPIES for name, call in zip(names, calls, strict=True)}
