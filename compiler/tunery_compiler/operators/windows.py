"""The geometry of a window that slides over a tensor's spatial axes."""

from collections.abc import Sequence
from dataclasses import dataclass

from tunery_compiler.operators.axes import replaced
from tunery_compiler.operators.registry import option
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.scalars import Index, Size, Value
from tunery_compiler.tensors.tensor import Tensor

Ints = Sequence[int] | None

# For each `auto_pad` that pads, whether an odd padding's larger half comes first.
_AUTO_PADS = {"NOTSET": None, "VALID": None, "SAME_UPPER": False, "SAME_LOWER": True}


@dataclass(frozen=True)
class Slide:
    """Along one axis: `count` windows of `taps` elements each, over `size` and its padding."""

    size: Size
    taps: Size
    stride: int
    dilation: int
    before: Size
    after: Size
    count: Size


@dataclass(frozen=True)
class Windows:
    slides: Sequence[Slide]

    @property
    def sizes(self) -> Index:
        return tuple(slide.size for slide in self.slides)

    @property
    def taps(self) -> Index:
        return tuple(slide.taps for slide in self.slides)

    @property
    def counts(self) -> Index:
        return tuple(slide.count for slide in self.slides)

    def place(self, window: Index, tap: Index) -> Index:
        triples = zip(self.slides, window, tap, strict=True)
        return tuple(w * each.stride + t * each.dilation - each.before for each, w, t in triples)

    def is_inside(self, place: Index, or_padding: bool = False) -> Value:
        return s.all_of(
            s.is_within(n, -each.before, each.size + each.after)
            if or_padding
            else s.is_within(n, 0, each.size)
            for each, n in zip(self.slides, place, strict=True)
        )

    def covering(self, place: Index, tap: Index) -> tuple[Value, Index]:
        """Whether a window has this tap at this place, and which."""
        exists, window = True, []
        for each, n, t in zip(self.slides, place, tap, strict=True):
            start = n + each.before - t * each.dilation
            exists &= (start % each.stride == 0) & s.is_within(start, 0, each.count * each.stride)
            window.append(start // each.stride)
        return exists, tuple(window)


@dataclass(frozen=True)
class Sliding:
    """The attributes that say how a window slides."""

    strides: Ints = None
    dilations: Ints = None
    pads: Ints = None
    auto_pad: str = "NOTSET"
    ceil_mode: int = 0

    def over(self, b: Builder, sizes: Sequence[Size], taps: Sequence[Size]) -> Windows:
        slides, is_early = [], option(b, self.auto_pad, _AUTO_PADS)
        for size, width, stride, dilation, before, after in self._axes(b, sizes, taps):
            reach = (width - 1) * dilation + 1
            if is_early is not None:
                total = (s.ceil_divide(size, stride) - 1) * stride + reach - size
                before, after = _split_padding(b, total, is_early)
            room = before + size + after - reach
            b.require(room > (-stride if self.ceil_mode else -1), "the window exceeds the input")
            count = room // stride + 1
            if self.ceil_mode:  # But no window starts in the padding at the end.
                count = s.ceil_divide(room, stride) + 1
                count = s.where((count - 1) * stride >= before + size, count - 1, count)
            slides.append(Slide(size, width, stride, dilation, before, after, *b.fixed(count)))
        return Windows(slides)

    def reversed(
        self, b: Builder, counts: Sequence[Size], taps: Sequence[Size], extra: Ints, sizes: Ints
    ) -> Windows:
        """For a transposed operator, which has the windows and gives what they slide over."""
        slides, is_early = [], option(b, self.auto_pad, _AUTO_PADS)
        for n, axis in enumerate(self._axes(b, counts, taps)):
            count, width, stride, dilation, before, after = axis
            whole = (count - 1) * stride + (width - 1) * dilation + 1 + (extra[n] if extra else 0)
            size = sizes[n - len(counts)] if sizes else count * stride
            if sizes or is_early is not None:
                before, after = _split_padding(b, whole - size, is_early is not False)
            (size,) = b.fixed(size if sizes else whole - before - after)
            slides.append(Slide(size, width, stride, dilation, before, after, count))
        return Windows(slides)

    def _axes(self, b: Builder, sizes: Sequence[Size], taps: Sequence[Size]) -> list[Index]:
        rank = len(sizes)
        strides, dilations = self.strides or [1] * rank, self.dilations or [1] * rank
        pads = self.pads if self.pads and self.auto_pad == "NOTSET" else [0] * 2 * rank
        columns = sizes, taps, strides, dilations, pads[:rank], pads[rank:]
        b.require(all(len(each) == rank for each in columns), "the window has other axes")
        b.require(s.all_of(n > 0 for n in (*taps, *strides, *dilations)), "the window is empty")
        return list(zip(*columns, strict=True))


def _split_padding(b: Builder, padding: Size, larger_first: bool) -> Index:
    total = s.maximum(padding, 0)
    before = (total + larger_first) // 2
    return b.fixed(before, total - before)


def unfold(
    b: Builder, data: Tensor, sizes: Tensor, axis: int, stride: int, dilation: int, is_padded: int
) -> Tensor:
    """The converter of the node that passes write to copy out the windows along an axis."""
    before, count, taps = sizes.numbers()

    def element(index: Index) -> Value:
        place = index[axis] * stride + index[axis + 1] * dilation - before
        is_inside = s.is_within(place, 0, data.shape[axis]) if is_padded else True
        return s.guarded(is_inside, data[(*index[:axis], place, *index[axis + 2 :])], 0)

    return b.compute(replaced(data.shape, axis, count, taps), data.dtype, element)
