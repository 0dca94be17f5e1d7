"""XLA's options for the programs around the kernels."""

from typing import Any

GPU_OPTIONS: dict[str, Any] = {
    # cuBLAS is as fast at these shapes, and tuning Triton's matmuls takes minutes.
    "xla_gpu_enable_triton_gemm": False,
    # What is left to XLA is small. Timing its variants would slow the start and take memory while the weights load.
    "xla_gpu_autotune_level": 0,
    # Capture the whole step as one CUDA graph, however few kernels stand between two library calls.
    "xla_gpu_graph_min_graph_size": 1,
    # Merged matmuls concatenate their operands, and XLA has miscompiled that for grouped heads.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # It would hand a kernel a slice of the step's table where it lies, which is not aligned as Mosaic GPU needs.
    "xla_gpu_enable_dynamic_slice_fusion": False,
    # This pass counts a pool that is updated in place several times over, and warns that it cannot fit.
    "xla_disable_hlo_passes": "rematerialization",
}
