"""What launchers know about a GPU."""

from typing import NamedTuple


class Card(NamedTuple):
    arch: int  # NVIDIA's compute capability times ten; 0 for AMD cards and the interpreter
    cores: int
    shared_bytes: int  # the most that one program may use
    interpreted: bool = False

    @property
    def dependent_launch(self) -> bool:
        """Whether a kernel may start before the one that it follows has ended."""
        return self.arch >= 90
