"""A simulated CUDA device, on which the product's GPU branches run on a CPU. It is no GPU, and proves no kernel.

Tensors are really on the CPU, and their storage carries a mark. The simulator then
- reports `cuda` for marked tensors, and raises CUDA's errors where devices mix (`tensors.py`);
- notes each operation that would make the host wait, and each collective (`gpu.py`);
- captures and replays graphs, operation by operation, on the captured tensors (`graphs.py`).

It does not model the order of streams, the reuse of memory, NCCL, DALI's decoder or compiled kernels.
"""

from simulated_cuda.gpu import Gpu
from simulated_cuda.runtime import on_the_host, simulated_cuda

__all__ = ["Gpu", "on_the_host", "simulated_cuda"]
