"""The fused ops that the passes produce, each the work of one kernel."""

from dataclasses import dataclass
from math import prod

from convserve.engine.cuda.indexing import IndexMap
from convserve.engine.cuda.layout import CHUNK, as_image, ceil_div, channels, pixels, round_up
from convserve.engine.ops import (
    Activation,
    Arithmetic,
    Array,
    BatchNorm,
    Concat,
    Conv,
    Moments,
    Op,
    Quantize,
    Shape,
)
from convserve.engine.selections import Selection
from convserve.engine.window import Pair, Window

POINTWISE = Window((1, 1))


@dataclass(frozen=True, eq=False)
class Affine:
    """x · scale + shift, for each channel."""

    scale: Array
    shift: Array


@dataclass(frozen=True)
class Residual:
    """Adds a ResNetUnit's residual at this point of its epilogue, rather than before it."""


EpilogueStep = Activation | Affine | Quantize | Residual
Epilogue = tuple[EpilogueStep, ...]
"""Elementwise steps that a kernel applies to its result before storing it."""

MAX_EPILOGUE_STEPS = 6
MAX_GATHER_INPUTS = 8
MAX_GATHER_AXES = 24
MAX_LEVELS = 8
MAX_BINS = 32


@dataclass(frozen=True, eq=False)
class ResNetUnit(Op):
    """A fused convolution: epilogue(conv(x · gate) + r), where r is nothing, z if `residual`, or `shortcut`(z).

    Despite the name, it covers every dense or grouped convolution and linear layer. The inputs are x, then the
    per-channel gate if `gated`, then z if r needs it.
    """

    conv: Conv
    gated: bool = False
    residual: bool = False
    shortcut: Conv | None = None
    epilogue: Epilogue = ()
    integer: bool = False
    """Whether it runs in int8. Its shortcut is then added where a residual would be, and not to the same sums."""
    shortcut_rounding: Quantize | None = None
    """In an int8 unit, the quantisation of the shortcut's result before it is added, if there is one."""

    def output_shape(self, *inputs: Shape) -> Shape:
        # A linear layer is a pointwise convolution, of an input of any rank.
        shape = self.conv.output_shape(as_image(inputs[0]))
        return shape if len(inputs[0]) == 4 else (*shape[:2], *inputs[0][2:])

    def macs(self, *inputs: Shape) -> int:
        shortcut = self.shortcut.macs(as_image(inputs[-1])) if self.shortcut else 0
        return self.conv.macs(as_image(inputs[0])) + shortcut

    @property
    def plain(self) -> bool:
        """Whether it is one ungrouped convolution of one input."""
        return self.conv.groups == 1 and not (self.gated or self.residual or self.shortcut)


@dataclass(frozen=True, eq=False)
class Depthwise(Op):
    """epilogue(conv(x)), for a convolution with a group for each input channel."""

    conv: Conv
    epilogue: Epilogue = ()

    def output_shape(self, *inputs: Shape) -> Shape:
        return self.conv.output_shape(*inputs)

    def macs(self, *inputs: Shape) -> int:
        return self.conv.macs(*inputs)

    @property
    def multiplier(self) -> int:
        return len(self.conv.weight) // self.conv.groups


def convolution_op(conv: Conv) -> ResNetUnit | Depthwise:
    return Depthwise(conv) if conv.groups > 1 and conv.weight.shape[1] == 1 else ResNetUnit(conv)


@dataclass(frozen=True, eq=False)
class TransposedUnit(Op):
    """epilogue(a transposed convolution of x). It has no kernel: `split_phases` turns it into plain convolutions."""

    conv: Conv
    """The transposed convolution's window and taps, with the output channels first as in a plain one."""
    shape: Shape
    epilogue: Epilogue = ()

    def output_shape(self, *inputs: Shape) -> Shape:
        return self.shape


@dataclass(frozen=True)
class StoredMoments(Moments):
    """The batch's mean and variance of restore(x), where x was stored standardised (see `lower_batch_norms`)."""

    restore: Affine


@dataclass(frozen=True, eq=False)
class StoredNorm:
    """A batch norm of restore(x), which uses the batch's own statistics of that value."""

    layer: BatchNorm
    restore: Affine


@dataclass(frozen=True, eq=False)
class BatchUnit(Op):
    """epilogue(norm(x) + r), where r is nothing, z if `residual`, or `shortcut`(z).

    It ends a residual block whose batch norms use batch statistics, and so cannot fold into its convolutions. The
    inputs are x and its moments, then z if r needs it, then for a shortcut z's moments.
    """

    norm: StoredNorm
    residual: bool = False
    shortcut: StoredNorm | None = None
    epilogue: Epilogue = ()

    def output_shape(self, *inputs: Shape) -> Shape:
        return inputs[0]


@dataclass(frozen=True, eq=False)
class Elementwise(Op):
    """epilogue(arithmetic(operands) + z), or with no arithmetic epilogue(x). z is last, if `residual`.

    An input has the output's shape, or one value for each channel.
    """

    arithmetic: Arithmetic | None = None
    residual: bool = False
    epilogue: Epilogue = ()
    flags_overflows: bool = False
    """Whether there is a further, last input: the overflow flags, which it sets if it has to quantise a NaN."""

    reads_float32 = True

    def output_shape(self, *inputs: Shape) -> Shape:
        inputs = inputs[:-1] if self.flags_overflows else inputs
        operands = inputs[:-1] if self.residual else inputs
        return self.arithmetic.output_shape(*operands) if self.arithmetic else operands[0]


@dataclass(frozen=True, eq=False)
class Cast(Elementwise):
    """Copies a value into the type of the output."""


@dataclass(frozen=True, eq=False)
class Gather(Op):
    """Rearranges data. `maps`, applied in order, take an output index to an index in the concatenated inputs."""

    shape: Shape
    maps: tuple[IndexMap, ...] = ()
    axis: int = 1  # along which the inputs are joined
    fill: float = 0.0  # the value of padding
    whole_chunks: bool = False
    """Set if every output chunk is one whole input chunk, although `first_channel` cannot show it."""

    def output_shape(self, *inputs: Shape) -> Shape:
        return self.shape

    def first_channel(self, *inputs: Shape) -> int | None:
        """If the output reads a chunk-aligned range of the concatenated inputs' channels, its start. Otherwise None."""
        joined = self._joined(inputs)
        if channels(self.shape) == channels(joined) == 1:
            return 0
        first, size = 0, pixels(self.shape)
        for index_map in self.maps:
            if not (found := index_map.by_channel(size)):
                return None
            first, size = first + found[0], found[1]
        edges = [first, *(channels(shape) for shape in inputs[:-1] if self.axis == 1)]
        return first if size == pixels(joined) and not any(edge % CHUNK for edge in edges) else None

    def keeps_pixels(self, *inputs: Shape) -> bool:
        """For a gather of whole chunks: whether every chunk stays at the same pixel position."""
        return pixels(self.shape) == pixels(self._joined(inputs)) and all(each.is_run for each in self.maps)

    def _joined(self, inputs: tuple[Shape, ...]) -> Shape:
        return Concat(self.axis).output_shape(*inputs) if len(inputs) > 1 else inputs[0]


@dataclass(frozen=True)
class View(Op):
    """A channel slice or concatenation that is done by aliasing memory, and so needs no launch."""

    shape: Shape

    def output_shape(self, *inputs: Shape) -> Shape:
        return self.shape


@dataclass(frozen=True)
class Heads:
    """Where an activation holds one matrix for each attention head.

    The pixels are the rows, and head h has `width` channels, starting at first + h · stride.
    """

    first: int
    stride: int
    width: int

    @property
    def chunks(self) -> int:
        return ceil_div(self.width, CHUNK)


@dataclass(frozen=True, eq=False)
class HeadProduct(Op):
    """a · bᵀ for each head. The output is laid out as `Heads` too, with each head padded to whole chunks."""

    heads: Shape
    operands: tuple[Heads, ...]

    def output_shape(self, *inputs: Shape) -> Shape:
        return 1, prod(self.heads) * round_up(pixels(inputs[1]), CHUNK), pixels(inputs[0])

    def macs(self, *inputs: Shape) -> int:
        return prod(self.heads) * prod(map(pixels, inputs)) * self.operands[0].width


@dataclass(frozen=True, eq=False)
class HeadAttention(Op):
    """`Attention` whose queries, keys, values and output are laid out as `Heads`. Output heads are padded to chunks."""

    heads: Shape
    operands: tuple[Heads, ...]
    scale: float
    bias: Array | None

    def output_shape(self, *inputs: Shape) -> Shape:
        return 1, prod(self.heads) * self.operands[2].chunks * CHUNK, pixels(inputs[0])

    def macs(self, *inputs: Shape) -> int:
        return prod(self.heads) * prod(map(pixels, inputs[:2])) * sum(x.width for x in self.operands[1:])


@dataclass(frozen=True, eq=False)
class YoloHead(Op):
    """Decodes a YOLO head to [1, 4 + classes, anchors]: each anchor's box, and the sigmoids of its class logits.

    The inputs are each level's box regression (four sides), and then each level's class logits. A pixel is an anchor.
    """

    box_terms: Array
    """[4, anchors, 5]: for each box coordinate, the coefficients of the four side distances, and a constant."""
    bin_values: Array | None
    """With DFL, the distance for each bin of a side's distribution. None if the network outputs distances directly."""

    def output_shape(self, *inputs: Shape) -> Shape:
        return 1, 4 + channels(inputs[-1]), self.box_terms.shape[1]


@dataclass(frozen=True)
class BestClasses(Selection):
    """`BestPerStep`, or the first step of `Candidates`: every pixel's best score, then their classes, as one row.

    The scores are the channels `classes` of the first input. An `objectness` is that channel of the second.
    """

    classes: range
    objectness: int | None = None

    def output_shape(self, *inputs: Shape) -> Shape:
        return 1, 2 * pixels(inputs[0])


@dataclass(frozen=True)
class RankAnchors(Selection):
    """The rest of `Candidates`. The inputs are the best classes, the boxes, and with `every_class` the scores."""

    count: int
    first_coordinate: int
    """The channel at which the boxes start."""
    classes: range
    every_class: bool

    def output_shape(self, *inputs: Shape) -> Shape:
        return 1, self.count, 7


@dataclass(frozen=True)
class Ingest(Op):
    """Converts a network input, uint8 pixels or float32 tensors, to the GPU's activation layout."""

    patch: Pair = (1, 1)
    """Each patch of this size becomes one pixel, whose channels run by input channel, line and column."""
    rounding: Quantize | None = None

    def output_shape(self, *inputs: Shape) -> Shape:
        if self.patch == (1, 1):
            return inputs[0]
        _, count, height, width = inputs[0]
        return 1, count * prod(self.patch), height // self.patch[0], width // self.patch[1]
