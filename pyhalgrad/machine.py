"""What the passes and the scheduler know of the hardware. Costs count vector operations."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    """It follows from the target alone, so that a plan never depends on where it was made."""

    lanes: int = 8  # float32 values in a vector
    gpu: bool = False
    has_float64_atomics: bool = False
    first_cache: int = 32 << 10  # bytes, as are the next two
    own_cache: int = 400_000  # what a tile can count on, of a core's second-level cache
    shared_cache: int = 2_800_000  # a core's share of the last level, which is a little slower
    tile_scale: tuple[float, float] = (1, 1)  # what tuning multiplies a tile's sides by
    memory_weight: float = 1  # what tuning multiplies the cost of memory traffic by

    @property
    def registers(self) -> int:
        """For vectors. AVX-512 has twice as many as the instruction sets before it."""
        return 32 if self.lanes >= 16 else 16

    @property
    def kernel(self) -> float:
        """Starting one more kernel."""
        return 6e6 if self.gpu else 5e4

    @property
    def compiling(self) -> float:
        """What one more operation to compile is taken to be worth."""
        return 1.5e4 if self.gpu else 1.5e3

    def traffic(self, size: float) -> float:
        """Moving a buffer of `size` bytes between a kernel and memory, once."""
        cached, near, far = (8 << 20, 0.4, 1.0) if self.gpu else (4 << 20, 0.1, 0.5)
        return size * (near if size <= cached else far) * self.memory_weight
