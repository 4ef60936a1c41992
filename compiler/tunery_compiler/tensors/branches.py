"""Branches. What their bodies take from outside must be stored beforehand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tunery.errors import TuneryError
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.flow import CarriedTensor, Pattern, flag_of, pattern_of
from tunery_compiler.tensors.frame import is_misfit
from tunery_compiler.tensors.instructions import VmRegister
from tunery_compiler.tensors.scalars import Value
from tunery_compiler.tensors.tensor import LONGEST_SHAPE, Tensor


@dataclass(frozen=True, eq=False)
class OpenRank:
    """A tensor whose rank only a run shows, or a shape whose length it does.

    `forms` has its possible shapes, the highest rank first, by the value that `tag` then has.
    """

    b: Builder
    register: VmRegister
    dtype: str
    forms: dict[int, Pattern]
    tag: Tensor

    def has(self, form: int) -> Value:
        return self.tag[()] == form

    def in_form(self, form: int) -> Tensor:
        """Only for code that runs if it has that form."""
        return _held(self.b, self.register, self.forms[form], self.dtype)

    def of_rank(self, rank: int | None = None) -> Tensor:
        """By default the highest. A run in which it has another is refused."""
        rank = len(usual_pattern(self)) if rank is None else rank
        fitting = {form: each for form, each in self.forms.items() if len(each) == rank}
        problem = f"a value whose rank depends on data must have rank {rank} here"
        self.b.require(s.any_of(map(self.has, fitting)), problem)
        self.b.flush_checks()
        return _held(self.b, self.register, pattern_of(*fitting.values()), self.dtype)


Result = Tensor | OpenRank
Case = tuple[Value, Callable[[], Sequence[Result]]]


def of_fixed_rank(result: Result) -> Tensor:
    return result.of_rank() if isinstance(result, OpenRank) else result


def usual_pattern(result: Result) -> Pattern:
    """Its shape when it has its highest rank."""
    patterns = _forms(result).values()
    rank = max(map(len, patterns))
    return pattern_of(*(each for each in patterns if len(each) == rank))


def choose(
    b: Builder, cases: Sequence[Case], may_fail: Callable[[TuneryError], bool] = is_misfit
) -> list[Result]:
    """The results of the one body whose condition holds.

    If `may_fail` allows a body's error, only a run that takes that body is refused.
    """
    flags = [flag_of(b, condition) for condition, _ in cases]
    registers: list[VmRegister] = []
    outcomes: dict[VmRegister, Sequence[Result]] = {}
    errors = []
    for flag, (_, body) in zip(flags, cases, strict=True):
        with b.assembler.when(flag), b.inner_scope():
            try:
                with b.undone_on_error():
                    results = body()
                    stored = [result.register for result in results]
            except TuneryError as error:
                if not may_fail(error):
                    raise
                errors.append(error)
                b.refuse(f"These inputs take a branch that cannot run. {error.message}")
                continue
            registers, outcomes[flag] = registers or [VmRegister() for _ in results], results
            for register, own in zip(registers, stored, strict=True):
                b.assembler.lend(register, own)
    if not outcomes:
        raise errors[0]
    return [
        _joined(b, register, {flag: results[n] for flag, results in outcomes.items()})
        for n, register in enumerate(registers)
    ]


def _joined(b: Builder, register: VmRegister, sources: dict[VmRegister, Result]) -> Result:
    """What `register` holds. `sources` are by the flag of the body that gives each."""
    dtype, *others = {source.dtype for source in sources.values()}
    if others:
        raise b.unsupported("branches whose results differ in type")
    alike: dict[int, list[Pattern]] = {}
    for source in sources.values():
        for form, pattern in _forms(source).items():
            alike.setdefault(form, []).append(pattern)
    forms = {form: pattern_of(*patterns) for form, patterns in alike.items()}
    is_one_rank = len({len(pattern) for pattern in forms.values()}) == 1
    if is_one_rank and (len(forms) == 1 or [None] in forms.values()):
        return _held(b, register, pattern_of(*forms.values()), dtype)
    tag = CarriedTensor(b, "int64", (), VmRegister())
    for flag, source in sources.items():
        with b.assembler.when(flag):
            if isinstance(source, OpenRank):
                tag.set(source.tag)
            else:
                tag.set(b.constant(_form_of(source), "int64"))
    ordered = dict(sorted(forms.items(), key=lambda item: -len(item[1])))
    return OpenRank(b, register, dtype, ordered, tag.get())


def _held(b: Builder, register: VmRegister, pattern: Pattern, dtype: str) -> Tensor:
    return b.held_in(register, b.sizes_of(register, pattern), dtype)


def _forms(result: Result) -> dict[int, Pattern]:
    if isinstance(result, OpenRank):
        return result.forms
    return {_form_of(result): pattern_of(result.shape)}


def _form_of(tensor: Tensor) -> int:
    """Its rank. What may be a shape is told apart by its length, which is another's rank."""
    is_list = (tensor.dtype, tensor.rank) == ("int64", 1) and s.is_known(tensor.size)
    return -1 - tensor.size if is_list and tensor.size <= LONGEST_SHAPE else tensor.rank
