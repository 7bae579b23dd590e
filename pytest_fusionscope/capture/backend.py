"""All that the neutral packages ask of a vendor."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pytest_fusionscope.base.origins import Origin
from pytest_fusionscope.base.progress import Progress
from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.capture.counters import Counters, no_counters
from pytest_fusionscope.capture.sources import Source
from pytest_fusionscope.capture.table import Integers, Mask, rows_as_text
from pytest_fusionscope.catalogue.extension_types import CaptureReader
from pytest_fusionscope.catalogue.extensions import Catalogue
from pytest_fusionscope.catalogue.ready_made import Entries
from pytest_fusionscope.catalogue.recorded import Recorded
from pytest_fusionscope.catalogue.snippets import Draft, Release

if TYPE_CHECKING:
    from pytest_fusionscope.capture.kernels import Kernel
    from pytest_fusionscope.capture.model import Capture


class Launch(NamedTuple):
    """What a kernel's name says beside its operator."""

    # The library call that launched it, such as "InplaceAdd". One call may launch several kernels.
    call: str = ""
    # The operators of a kernel that a compiler fused, in order.
    parts: tuple[str, ...] = ()
    # It is a conversion that a compiler put round another operator.
    is_inserted: bool = False
    # torch.compile made it, from operators that its name does not list.
    is_compiled: bool = False


class Fallback(NamedTuple):
    """The launches that run on a slow, general processor for want of a kernel."""

    rows: Mask
    unit: str
    advice: str


class Backend(ABC):
    """A profiler's files and a vendor's operators. The hook `fusionscope_backends` returns it."""

    # As reports give it.
    name: str
    # Without pipe counters, its captures are priced from durations, and are not at fault for that.
    has_counters = False
    # Each operator of a recording is one kernel. Otherwise the device splits some and joins others.
    runs_as_recorded = False
    # Its kernels run on the host, so that nothing is launched and nothing is waited for.
    is_the_host = False
    # What an item to build asks for.
    own_kernel = "your own kernel"
    # Its patterns and ready-made operators, in the order in which they are looked for. Each of the first
    # is one operator written out, and counts as that operator in the second.
    decomposed: Entries = ()
    composed: Entries = ()
    # The oldest release that runs a torch._foreach call as one kernel.
    foreach_since: Release | None = None
    # The vendor's packages that its snippets call. The first registers the operators.
    libraries: tuple[str, ...] = ()

    @abstractmethod
    def sources_in(self, folder: Path, files: list[Path], readers: Sequence[CaptureReader]) -> list[Source]:
        """Its runs among `files`, which are all that lie below `folder`."""

    @abstractmethod
    def why_no_source(self, folder: Path, files: list[Path]) -> str:
        """What the user should give instead."""

    @abstractmethod
    def source_of(self, file: Path, readers: Sequence[CaptureReader]) -> Source | None:
        """For a file that the user named. None leaves it to the next backend."""

    def whole_export(self, source: Source) -> Source:
        """Where a file is one slice of a table, all of that table."""
        return source

    @abstractmethod
    def read(self, source: Source, catalogue: Catalogue, progress: Progress) -> list[Capture]:
        """One capture for each device."""

    def saved_rows(self, source: Source, captures: Sequence[Capture]) -> Iterator[list[str]]:
        """A header, and then the run's rows as text, in the order of its files."""
        return rows_as_text([capture.table for capture in captures], lambda column: column)

    @abstractmethod
    def launch(self, name: str, op: str) -> Launch: ...

    def counters(self, capture: Capture, rows: Integers) -> Counters:
        return no_counters(capture.duration_us[rows])

    def in_graph(self, capture: Capture) -> Mask:
        """The kernels that a graph launched."""
        graph = capture.table.text("graph")
        return graph.where(map(bool, graph.values))

    def fallback(self, capture: Capture) -> Fallback | None:
        return None

    def chips(self, capture: Capture) -> tuple[Chip, ...]:
        """Those that it may have run on, the likeliest first. Empty where nothing says."""
        return ()

    @abstractmethod
    def origins(self, capture: Capture, rows: Iterable[int], progress: Progress) -> dict[int, Origin]:
        """The code that launched the kernels at these positions, where the run recorded it."""

    def attention_in_place(
        self, kernel: Kernel, recorded: Recorded | None, s: Draft, *, trains: bool, only_the_result: bool
    ) -> str:
        """The code that runs this attention kernel on tensors whose heads are not transposed for it."""
        s.refuse("no call takes that layout")

    def keep_one_format(self, conversion: Kernel, s: Draft) -> None:
        """Write the switch that keeps the framework from converting this kernel's input and back."""
        s.refuse("the framework has no such switch")
