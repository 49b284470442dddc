"""Units of GPU work, and the constants that turn them into time."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["matmul", "attention", "fused", "eager", "optimizer"]


@dataclass(frozen=True)
class Kernel:
    """What one operator, or one kernel that Inductor fused, asks of the GPU."""

    kind: Kind
    name: str
    bytes: int
    flops: int = 0
    launches: int = 1


@dataclass(frozen=True)
class Collective:
    name: str
    bytes: int  # of the whole tensor, not of one rank's shard
    ranks: int


@dataclass(frozen=True)
class Hardware:
    """Rates that large kernels reach in practice, which are below the data sheet's peaks."""

    memory_bytes_per_s: float = 2.8e12
    matmul_flops_per_s: float = 650e12
    launch_seconds: float = 2e-6
    flash2_flops_per_s: tuple[float, float] = (250e12, 210e12)  # forward, backward
    flash3_flops_per_s: tuple[float, float] = (420e12, 350e12)
    nvlink_bytes_per_s: float = 350e9
    pcie_bytes_per_s: float = 20e9
    flash_attention: Literal[2, 3] = 2
    link: Literal["nvlink", "pcie"] = "nvlink"

    def kernel_seconds(self, kernel: Kernel) -> float:
        rate = self.matmul_flops_per_s
        if kernel.kind == "attention":
            forward, backward = {2: self.flash2_flops_per_s, 3: self.flash3_flops_per_s}[self.flash_attention]
            rate = backward if kernel.name.endswith("backward") else forward
        busy = max(kernel.bytes / self.memory_bytes_per_s, kernel.flops / rate)
        return busy + kernel.launches * self.launch_seconds

    def collective_seconds(self, collective: Collective) -> float:
        """On a ring, where a rank receives every shard but its own. An all-reduce goes round twice."""
        rounds = 2 if collective.name == "all_reduce" else 1
        received = rounds * collective.bytes * (collective.ranks - 1) / collective.ranks
        rate = {"nvlink": self.nvlink_bytes_per_s, "pcie": self.pcie_bytes_per_s}[self.link]
        return received / rate + self.launch_seconds


H100 = Hardware()
