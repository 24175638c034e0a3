"""Compile a kernel for an explicit target, which requires no GPU."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Self

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

POINTER_TYPES = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}


class KernelSpec(NamedTuple):
    """Everything that determines a binary, apart from the target. Hashable."""

    kernel: triton.JITFunction
    signature: tuple[tuple[str, str], ...]  # the name and Triton type of each argument
    constants: tuple[tuple[str, int], ...]  # the name and value of each constexpr argument; these come last
    aligned_indices: tuple[int, ...]  # the pointer arguments whose addresses are multiples of 16
    warp_count: int
    register_limit: int

    @classmethod
    def from_arguments(
        cls,
        kernel: triton.JITFunction,
        types: Mapping[str, str],
        constants: Mapping[str, int],
        aligned: Collection[str],
        warp_count: int,
        register_limit: int,
    ) -> Self:
        """Order `types`, `constants` and `aligned` by the kernel's arguments, and ignore any other names in them."""
        names = kernel.arg_names
        return cls(
            kernel,
            tuple((name, "constexpr" if name in constants else types[name]) for name in names),
            tuple((name, constants[name]) for name in names if name in constants),
            tuple(index for index, name in enumerate(names) if name in aligned),
            warp_count,
            register_limit,
        )


def compile_kernel(spec: KernelSpec, target: GPUTarget) -> CompiledKernel:
    """Compile `spec`, or load it from Triton's disk cache."""
    attributes = {(index,): [["tt.divisibility", 16]] for index in spec.aligned_indices}
    source = ASTSource(spec.kernel, dict(spec.signature), dict(spec.constants), attributes)
    # From Triton 3.10, multiplications and additions are fused only on request.
    options = {"num_warps": spec.warp_count, "maxnreg": spec.register_limit, "enable_fp_fusion": True}
    return triton.compile(source, target=target, options=options)
