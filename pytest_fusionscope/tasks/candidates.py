"""The plan's snippet as a function of the reference's arguments."""

from __future__ import annotations

import ast
import builtins
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pytest_fusionscope.catalogue.recorded import Recorded, RecordedTensor
from pytest_fusionscope.catalogue.snippets import Snippet, called, literal, variables
from pytest_fusionscope.tasks.bindings import is_a_cache, is_an_optimiser, module_of, optimiser_state
from pytest_fusionscope.tasks.code import MARK, Listing, UnwritableError, listed, number, size
from pytest_fusionscope.tasks.functions import Function
from pytest_fusionscope.tasks.program import Program, free_names, names_in_a_list

# A sum that the snippet adds to starts here, unless the recording has it.
_DEFAULTS = {"total": 0.0}


@dataclass(frozen=True)
class Candidate:
    # Classes, and set-up that reads no tensor.
    definitions: tuple[str, ...]
    # `candidate` is the last.
    functions: tuple[Function, ...]
    # The arguments that it does not read.
    unread: tuple[str, ...] = ()


def candidate_of(
    program: Program, libraries: Collection[str], *, is_hoisted: bool, endings: Sequence[str] = ()
) -> Candidate:
    """`endings` has, for each result, what gives it the shape of the reference's."""
    snippet, parameters = program.snippet, program.parameters
    assert snippet
    if is_a_cache(snippet):
        comment = "# In the model, move these lines into a method, and cache that with functools.lru_cache."
        return Candidate((), _kept(parameters, f"{comment}\nreturn reference({listed(parameters)})"))
    definitions, functions = list(snippet.definitions), []
    setup, code = _setup(program, snippet), snippet.code
    known = {*dir(builtins), *libraries, "torch", "holding", *_defined(definitions)}
    takes_in_setup = [name for name in free_names(_plain(setup)) if name not in known]
    if setup and not (takes_in_setup or MARK.search(setup)):
        definitions.append(setup)
        known |= variables(setup, ast.Store)
    elif setup:
        lines = [*_bindings(program, takes_in_setup, ()), setup]
        made = variables(_plain(setup), ast.Store)
        kept = listed(name for name in free_names(f"{code}\n{listed(snippet.gives)}") if name in made)
        own = tuple(name for name in parameters if name in free_names(_plain("\n".join(lines))))
        own = own or parameters[:1]  # for its sizes
        functions.append(Function("prepare", own, "\n".join([*lines, f"return {kept}"]), "once"))
        code = f"{kept} = prepare({listed(own)})\n{code}"
    others = [name for name in program.results if name not in program.gives]
    needed = [
        name for name in free_names(f"{code}\n{listed(snippet.gives)}") if name not in {*known, "prepare"}
    ]
    lines = [*_bindings(program, needed, others), code]
    returned = _returned(program, snippet, others, endings)
    body = _marking_the_unused("\n".join([*lines, f"return {returned}"]))
    unread = tuple(name for name in parameters if name not in free_names(_plain(body)))
    last = _kept(parameters, body) if is_hoisted else (Function("candidate", parameters, body),)
    return Candidate(tuple(definitions), (*functions, *last), unread)


def _marking_the_unused(body: str) -> str:
    """A snippet may name a result that only the model's next call reads."""
    unused = variables(_plain(body), ast.Store) - variables(_plain(body), ast.Load) - {"_"}
    for name in unused:
        body = re.sub(rf"^([\w, ]*)\b{name}\b(?=[\w, ]* = )", rf"\1_{name}", body, flags=re.MULTILINE)
    return body


def _kept(parameters: tuple[str, ...], body: str) -> tuple[Function, ...]:
    return (Function("candidate", parameters, body, "once"),)


def _plain(code: str) -> str:
    return MARK.sub(r"\2", code)


def _defined(definitions: Sequence[str]) -> set[str]:
    return {name for text in definitions for name in re.findall(r"^(?:class|def) (\w+)", text, re.MULTILINE)}


def _setup(program: Program, snippet: Snippet) -> str:
    """The snippet's own, after the modules that it takes."""
    lines = []
    for name, source in snippet.takes.items():
        if isinstance(source, Recorded) and name in program.words:
            module = module_of(source)
            keywords = {key: literal(value) for key, value in module.keywords.items()}
            tensors = {key: f"{name}_{key}" for key in module.tensors}
            lines.append(
                f"{name} = {called(f'torch.nn.{module.kind}', *map(_sized, module.arguments), **keywords)}"
            )
            lines += [f"{name} = {called('holding', name, **tensors)}"] if tensors else []
    if not is_an_optimiser(snippet):
        return "\n".join(filter(None, [*lines, snippet.setup]))
    state = optimiser_state(snippet, program.site)
    return "\n".join(
        (
            f"parameters, lr = [parameter], {state.lr:.6g}",
            *(
                [f"weight_decay = {state.weight_decay:.6g}"]
                if "weight_decay" in free_names(snippet.setup)
                else []
            ),
            snippet.setup,
            "# As it stood before the recorded update.",
            "parameter.grad = gradient",
            f"step = torch.tensor({state.steps_before!r}, device=parameter.device)",
            "optimizer.state[parameter].update(step=step, exp_avg=first_moment, exp_avg_sq=second_moment)",
        )
    )


def _sized(value: object) -> str:
    if isinstance(value, list):
        return f"[{listed(map(_sized, value))}]"
    return size(value) if type(value) is int else literal(value)


def _bindings(program: Program, names: Sequence[str], results: Sequence[str]) -> list[str]:
    """Lines that set these variables, and compute the results which the snippet does not give."""
    snippet, lines = program.snippet, []
    assert snippet
    tensors: dict[str, RecordedTensor] = {name: program.results[name] for name in results}
    numbers = _DEFAULTS | dict(snippet.numbers)
    for name in names:
        source = snippet.takes.get(name)
        if name in program.takes:
            tensors[name] = program.takes[name]
        elif isinstance(source, tuple):
            parts = names_in_a_list(name, len(source))
            tensors |= {part: program.takes[part] for part in parts}
            lines.append(f"{name} = [{listed(parts)}]")
        elif name in numbers:
            value = numbers[name]
            lines.append(f"{name} = {number(value) if type(value) is float else literal(value)}")
        elif name not in program.parameters:
            raise UnwritableError(f"the recording does not give the snippet's variable {name}")
    listing = Listing({*program.words, *program.takes, *program.results})
    body = program.body(listing, list(tensors.values()))
    for name, tensor in tensors.items():
        listing.name(name, body.value(tensor))
    return [*listing.lines(), *lines]


def _returned(program: Program, snippet: Snippet, others: Sequence[str], endings: Sequence[str]) -> str:
    ending_of, texts = dict(zip(program.results, endings, strict=False)), []
    for name, given in snippet.gives.items():
        if not isinstance(given, tuple):
            texts.append(name + ending_of.get(name, ""))
        elif len(program.results) == 1:
            texts.append(f"{name}[0]")
        else:
            texts.append(f"*{name}")
    texts += others
    return f"tuple({texts[0][1:]})" if len(texts) == 1 and texts[0].startswith("*") else listed(texts)
