"""One site of a recording as a function: its arguments, its operators and its results."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from pytest_fusionscope.base.recorded_operators import Operator, View
from pytest_fusionscope.catalogue.recorded import Recorded, RecordedTensor
from pytest_fusionscope.catalogue.snippets import Snippet, variables
from pytest_fusionscope.dataflow.recording.allocations import Allocations
from pytest_fusionscope.dataflow.recording.storages import may_overlap
from pytest_fusionscope.tasks.arguments import Argument, arguments_for, as_the_model_holds_it, with_its_sizes
from pytest_fusionscope.tasks.bindings import is_a_cache, is_an_optimiser, module_of
from pytest_fusionscope.tasks.body import Body
from pytest_fusionscope.tasks.code import Listing, UnwritableError, listed, unused_name
from pytest_fusionscope.tasks.functions import Function
from pytest_fusionscope.tasks.sites import Occurrence

# A function with no other argument takes this one, for its device.
LIKE = "like"
_OPTIMISER_TAKES = frozenset({"parameter", "gradient", "first_moment", "second_moment"})
# A snippet may take a tensor from before a few copies, which launched nothing or lie beside its kernels.
_FURTHEST = 4
_Test = Callable[[View], bool]


class Program:
    def __init__(self, memory: Allocations, occurrence: Occurrence) -> None:
        self.memory, self.snippet = memory, occurrence.snippet
        snippet = self.snippet or Snippet()
        self.words = frozenset(re.findall(r"[A-Za-z_]\w*", _without_comments(snippet.text)))
        # The snippet's variables, with a name for each tensor of a list or a module.
        self.takes = {name: as_the_model_holds_it(tensor) for name, tensor in _takes(snippet)}
        self.gives = {
            name: with_its_sizes(tensor)
            for key, given in snippet.gives.items()
            for name, tensor in _each(key, given)
        }
        self.site = self._site(occurrence)
        self.trains = (
            bool(self.site) and memory.has_a_backward_pass(self.site) and not is_an_optimiser(snippet)
        )
        self.prepared = occurrence.prepared
        given = [*self.gives.values(), *self.prepared]
        self.arguments = arguments_for(memory, self.site, self.takes, given, self.words)
        self.inputs = [each for each in self.arguments if not each.is_new]
        self.parameters = tuple(each.name for each in self.inputs) or (LIKE,)
        self.in_place = self._in_place(snippet)
        self.results = self._results()
        if not self.results:
            raise UnwritableError("the recording shows no result of its kernels")

    def _site(self, occurrence: Occurrence) -> list[int]:
        memory, site = self.memory, set(occurrence.operators)
        if self.snippet is None:
            # A kernel cannot draw what torch draws, such as a dropout's mask, so it is given that.
            site -= {index for index in site if _only_draws(memory.operators[index])}
        for tensor in self.gives.values():
            site |= self._path_from(site, self._writer(tensor), lambda view: False)
        for tensor in self.takes.values():
            site |= self._link(site, tensor)
        whole = memory.with_those_between(site)
        if len(whole) - len(site) > max(len(site), _FURTHEST):
            raise UnwritableError("the recording places its kernels far apart, as in two layers")
        return whole

    def _writer(self, tensor: RecordedTensor) -> int:
        return self.memory.version(tensor.view.storage, tensor.moment)[1]

    def _link(self, site: Collection[int], taken: RecordedTensor) -> set[int]:
        """The operators between a snippet's variable and what the site reads, which tie their values."""
        reads = [view for index in site for view in self.memory.operators[index].inputs]

        def is_taken(view: View) -> bool:
            return _share_elements(view, taken.view)

        def is_read(view: View) -> bool:
            return any(_share_elements(view, read) for read in reads)

        if is_read(taken.view) or self._writer(taken) in site:
            return set()
        writers = {writer for view in reads for writer, _ in view.writers}.difference(site)
        before = [self._path_from((), writer, is_taken) for writer in writers]
        return set().union(*before) or self._path_from((), self._writer(taken), is_read)

    def _path_from(
        self, site: Collection[int], index: int, is_start: _Test, left: int = _FURTHEST
    ) -> set[int]:
        """The operators that lead to this one from the site, or from a tensor that `is_start` knows."""
        if index < 0 or index in site or not left:
            return set()
        path = set()
        for view in self.memory.operators[index].inputs:
            if is_start(view) or any(writer in site for writer, _ in view.writers):
                path.add(index)
            else:
                path.update(*(self._path_from(site, at, is_start, left - 1) for at, _ in view.writers))
        return path and path | {index}

    def _in_place(self, snippet: Snippet) -> frozenset[int]:
        """The arguments that it overwrites. Where a snippet gives a new tensor, the reference does too."""
        operators = self.memory.operators
        written = {view.storage for index in self.site for view in operators[index].outputs if view}
        assigned = variables(snippet.code, ast.Store)
        renewed = {
            tensor.view.storage
            for key, given in snippet.gives.items()
            for _, tensor in _each(key, given)
            if key in assigned
        }
        kept = (each.version[0] for each in self.inputs if not self.needs_gradient(each))
        return frozenset(written.intersection(kept) - renewed)

    def needs_gradient(self, argument: Argument) -> bool:
        reads = (view for index in self.site for view in self.memory.operators[index].inputs)
        return self.trains and any(v.needs_gradient for v in reads if v.storage == argument.version[0])

    def _is_detached(self, read: View) -> bool:
        """The model gives this read no gradient, though it has one as the reference holds it."""
        if (
            read.needs_gradient
            or read.source == "overwritten"
            or "float" not in read.dtype
            or not self.trains
        ):
            return False
        if any(self.memory.operators[index].untracked == "function" for index in self.site):
            return False  # nothing has a gradient in there
        if writers := [self.memory.operators[writer] for writer, _ in read.writers if writer in self.site]:
            return any(each.learns for each in writers)
        return any(each.version[0] == read.storage and self.needs_gradient(each) for each in self.inputs)

    def _results(self) -> dict[str, RecordedTensor]:
        results, given = dict(self.gives), {each.view.storage for each in self.gives.values()}
        others = [each for each in self._read_later() if each.view.storage not in given]
        for name, tensor in self.gives.items():
            # The model copies it into the layout in which the snippet gives it.
            if copy := next((each for each in others if _is_a_clone_of(each, tensor)), None):
                results[name] = copy
                others.remove(copy)
        others += self.prepared
        for count, tensor in enumerate(others, 1):
            wish = "kept" if self.gives else "y" if len(others) == 1 else f"y{count}"
            results[unused_name(wish, {*results, *self.words, *self.parameters})] = tensor
        return results

    def _read_later(self) -> Iterator[RecordedTensor]:
        operators, end = self.memory.operators, max(self.site, default=0) + 1
        made: dict[int, list[tuple[int, int, View]]] = {}
        for index in self.site:
            for slot, view in enumerate(operators[index].outputs):
                if view and view.elements != 0:
                    made.setdefault(view.storage, []).append((index, slot, view))
        gathered = {each.view.storage for each in self.prepared}
        for storage, writes in made.items():
            held = [each for each in self.arguments if each.version[0] == storage]
            readers = [at for index, slot, _ in writes for at in self._outside_readers(index, slot)]
            if storage in gathered and len(readers) <= sum(
                each.view.storage == storage for each in self.prepared
            ):
                continue
            is_state = any(each.version[1] < 0 and not each.is_new for each in held)
            if (
                readers
                or is_state
                or writes[-1][2].exposed
                or ((not self.snippet or is_a_cache(self.snippet)) and self._is_final(*writes[-1][:2]))
            ):
                for view in [each.tensor.view for each in held] or [writes[0][2]]:
                    yield RecordedTensor(operators, min(end, writes[-1][0] + 1), view)

    def _outside_readers(self, index: int, slot: int) -> Iterator[int]:
        """Without the site's own backward pass, which autograd runs, and copies that nothing reads."""
        memory = self.memory
        for reader in memory.readers.get((index, slot), ()):
            is_dead = Recorded.at(memory.operators, reader).is_copy and (reader, 0) not in memory.readers
            is_its_backward = self.trains and memory.operators[reader].backward
            if reader not in self.site and not is_its_backward and not (is_dead and self.snippet):
                yield reader

    def _is_final(self, index: int, slot: int) -> bool:
        """No operator reads it, so the step returns it. A norm's unused statistics do not count."""
        operator = self.memory.operators[index]
        unread = [
            all(
                self.trains and self.memory.operators[at].backward
                for at in self.memory.readers.get((index, n), ())
            )
            for n in range(len(operator.outputs))
        ]
        if operator.backward or operator.short_name in ("topk", "sort", "max", "min"):
            return unread[slot] and (operator.backward or all(unread))
        return slot == 0 and all(unread)

    @property
    def lists(self) -> dict[str, list[str]]:
        """The snippet's lists of tensors, with the name of each tensor."""
        bound = {**self.snippet.takes, **self.snippet.gives} if self.snippet else {}
        lists = {name: each for name, each in bound.items() if isinstance(each, tuple) and len(each) > 2}
        return {name: names_in_a_list(name, len(each)) for name, each in lists.items() if name in self.words}

    @property
    def is_quantised(self) -> bool:
        """With an operator of the vendor's, which then has no float64 form."""
        operators = [self.memory.operators[index] for index in self.site]
        dtypes = {view.dtype for each in operators for view in (*each.inputs, *each.outputs) if view}
        has_bytes = any(name in ("int8", "uint8") or name.startswith("float8") for name in dtypes)
        return has_bytes and not all(each.name.startswith("aten.") for each in operators)

    @property
    def is_random(self) -> bool:
        return any(map(_draws, (self.memory.operators[index] for index in self.site)))

    @property
    def reads_noise(self) -> bool:
        """As a sampler does, which divides each probability by a number of its own."""
        writers = (self.memory.operators[each.version[1]] for each in self.inputs if each.version[1] >= 0)
        return any(each.short_name == "exponential" for each in writers)

    def body(self, listing: Listing, wanted: Collection[RecordedTensor], *, whole: bool = False) -> Body:
        """Its operators, or without `whole` only those that the wanted tensors need."""
        memory = self.memory
        versions = {memory.version(each.view.storage, each.moment) for each in wanted}
        needed = memory.with_all_before({writer for _, writer in versions if writer in self.site})
        site = [index for index in self.site if whole or index in needed]
        device = f"{self.parameters[0]}.device"
        body = Body(
            memory,
            site,
            self.arguments,
            listing,
            device=device,
            in_place=self.in_place,
            wanted=versions,
            detached=self._is_detached,
        )
        for index in site:
            body.run(index)
        return body

    def reference(self) -> Function:
        names = [
            unused_name(f"new_{name}", self.parameters) if name in self.parameters else name
            for name in self.results
        ]
        listing = Listing(names)
        body = self.body(listing, list(self.results.values()), whole=True)
        returned = []
        for name, tensor in zip(names, self.results.values(), strict=True):
            code = body.value(tensor)
            if any(tensor is each for each in self.prepared):
                code = code if tensor.view.is_contiguous else code.then(".contiguous()")
            returned.append(listing.name(name, code, any_name=True))
        lines = listing.lines()
        if len(returned) == 1 and lines and lines[-1].startswith(f"{returned[0]} = "):
            returned = [lines.pop().partition(" = ")[2]]
        return Function("reference", self.parameters, "\n".join([*lines, f"return {listed(returned)}"]))


def _share_elements(one: View, other: View) -> bool:
    return one.storage == other.storage and may_overlap(one, other)


def _draws(operator: Operator) -> bool:
    """Attention is marked as random even without dropout."""
    if "attention" not in operator.name:
        return operator.random
    return bool(operator.arguments.get("dropout_p")) or operator.arguments.get("keep_prob", 1) != 1


def _is_a_clone_of(result: RecordedTensor, source: RecordedTensor) -> bool:
    maker = result.operators[result.moment - 1]
    if maker.short_name != "clone" or source.held_shape or source.held_dtype:
        return False
    read = maker.inputs[0]
    return (read.storage, read.shape, read.order) == (source.view.storage, source.shape, source.view.order)


def _only_draws(operator: Operator) -> bool:
    return operator.random and all(view.source == "overwritten" for view in operator.inputs)


def _without_comments(code: str) -> str:
    return re.sub(r"#.*", "", code)


def names_in_a_list(name: str, length: int) -> list[str]:
    stem = f"{name}_" if name[-1].isdigit() else name
    return [f"{stem}{count}" for count in range(1, length + 1)]


def _each(name: str, source: RecordedTensor | Sequence[RecordedTensor]) -> list[tuple[str, RecordedTensor]]:
    if isinstance(source, RecordedTensor):
        return [(name, source)]
    return list(zip(names_in_a_list(name, len(source)), source, strict=True))


def _takes(snippet: Snippet) -> Iterator[tuple[str, RecordedTensor]]:
    """A match binds more names than its snippet reads."""
    read = (
        [] if is_a_cache(snippet) else free_names(f"{snippet.setup}\n{snippet.code}\n{listed(snippet.gives)}")
    )
    read += _OPTIMISER_TAKES if is_an_optimiser(snippet) else ()
    written = f"{snippet.code}\n{snippet.setup}"
    for name in sorted(snippet.takes.keys() & read, key=lambda name: (_first_use(name, written), name)):
        source = snippet.takes[name]
        if isinstance(source, Recorded):
            yield from ((f"{name}_{key}", replace(each)) for key, each in module_of(source).tensors.items())
        else:
            yield from _each(name, source)


def _first_use(name: str, code: str) -> int:
    """As an operand, so that a task takes its arguments in the order of the call."""
    found = re.search(rf"\b{name}\b(?![\w, ]* = )", _without_comments(code))
    return found.start() if found else len(code)


def free_names(code: str) -> list[str]:
    """Those that it reads before it has set them."""
    free, bound = [], set[str]()
    for statement in ast.parse(code).body:
        nodes = list(ast.walk(statement))
        local = {
            name.id
            for node in nodes
            if isinstance(node, ast.comprehension | ast.For)
            for name in ast.walk(node.target)
            if isinstance(name, ast.Name)
        }
        local |= {node.arg for node in nodes if isinstance(node, ast.arg)}
        local |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
        stored = variables(ast.unparse(statement), ast.Store)
        names = [node for node in nodes if isinstance(node, ast.Name) and node.id not in local | bound]
        free += [node.id for node in names if isinstance(node.ctx, ast.Load) or node.id not in stored]
        bound |= local | stored
    return list(dict.fromkeys(free))
