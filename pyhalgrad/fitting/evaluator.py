"""Averaging a call over examples, in this process or on a Dask cluster."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, Protocol

from .objective import Objective
from .vectors import add, times


class Examples(Protocol):
    """Indexing loads one example, on whichever machine evaluates it."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Objective: ...


class Evaluator:
    def __init__(self, examples: Examples, client: Any = None) -> None:
        self.count = len(examples)
        self._source: Any = examples
        self.can_vary = is_dataclass(examples)
        self._client = client
        if client is None:
            self._examples: Any = [examples[0]] if self.count == 1 else examples
        elif not hasattr(client, "nthreads"):
            raise TypeError(f"'client' must be a distributed.Client, not {client!r}")
        else:
            self._examples = self._shared(examples)

    def variant(self, **changes: Any) -> "Evaluator":
        """An evaluator of the same examples, a dataclass, with some of its fields changed."""
        return Evaluator(replace(self._source, **changes), self._client)

    def first(self, call: Callable[..., Any], *args: Any) -> Any:
        """`call(objective, *args)` on the first example."""
        return next(self._results(call, args, [0]))

    def mean(
        self, call: Callable[..., tuple[Any, ...]], *args: Any, batch: Sequence[int] | None = None
    ) -> tuple[Any, ...]:
        """The mean of `call(objective, *args)` over `batch`, by default all the examples.

        Results are added in order, so the sum has the same bits however the work was spread.
        """
        indices = range(self.count) if batch is None else batch
        results = self._results(call, args, indices)
        sums = next(results)
        for result in results:
            pairs = zip(sums, result, strict=True)
            sums = tuple(add(a, b) if isinstance(a, dict) else a + b for a, b in pairs)
        if len(indices) == 1:
            return sums
        share = 1 / len(indices)
        return tuple(times(x, share) if isinstance(x, dict) else x * share for x in sums)

    def _results(
        self, call: Callable[..., Any], args: tuple[Any, ...], indices: Sequence[int]
    ) -> Iterator[Any]:
        if self._client is None:
            yield from (call(self._examples[index], *args) for index in indices)
            return
        # A window of tasks keeps every worker busy, and the results held independent of the count.
        window = 4 * max(sum(self._client.nthreads().values()), 1)
        shared = self._shared(args)
        pending: deque[Any] = deque()
        for index in indices:
            pending.append(
                self._client.submit(_task, call, self._examples, index, shared, pure=False)
            )
            if len(pending) >= window:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def _shared(self, value: Any) -> Any:
        """A future for `value`. Unlike scattered data, it is rebuilt when its worker dies."""
        return self._client.submit(_Sealed.opened, _Sealed(value), pure=False)


@dataclass(frozen=True, eq=False, repr=False)
class _Sealed:
    """Keeps Dask from searching a value for tasks and keys of its own."""

    value: Any

    def opened(self) -> Any:
        return self.value


def _task(call: Callable[..., Any], examples: Examples, index: int, args: tuple[Any, ...]) -> Any:
    return call(examples[index], *args)
