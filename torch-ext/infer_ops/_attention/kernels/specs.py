"""The records that the host hands to the kernels. This module does not need Triton."""

from dataclasses import dataclass, field

from ..._kv.kernels.specs import Fp8, Int4Layout
from ..._runtime.kernels.specs import Constant

HIDDEN_BIAS = -1e30  # an additive mask hides its key at or below this, or at the least value of its dtype
LATENT_QK_DIM = 576  # see latent/kernel.py
LATENT_V_DIM = 512
SHORT_SEGMENT = 512
LONG_SEGMENT = 2048
LONG_SEGMENTS_FROM = 8192  # see common/segments.py
TMA_SPAN = 2**30  # see hopper/transfers.py
LIST_HEADER = 2  # see survey.py
PLAN_FIELDS = 5
PLAN_SEQUENCES = 1024  # see balance.py


@dataclass(frozen=True)
class Tiles(Constant):
    """How the portable attention kernel cuts up its work. A tile's rows are (token, head in group) pairs."""

    rows: int
    keys: int = field()
    qk_main: int  # the head dim is covered by two powers of two, so that 576 is 512 + 64 and not 1024
    qk_rest: int
    v_block: int  # wider values are shared out between programs
    warps: int
    registers: int | None  # a cap for each thread
    lookahead: int  # how many blocks of keys are loaded ahead of the one in use
    interior: bool  # whether blocks that every row sees get a loop of their own, without masks
    shared_bytes: int  # an upper estimate
    per_core: int = 0  # how many programs a core runs at once, unless that follows from the rest


@dataclass(frozen=True)
class Part(Constant):
    """What is known at compile time about the cached or the fresh keys."""

    keys: int = field()  # in a block
    page_size: int  # 0 without a page table
    fp8: Fp8 | None
    narrow: bool  # bf16 queries meet these keys as fp16, which is what a card turns fp8 into quickly
    v_in_k: bool  # the values are the first columns of the keys
    masked: bool
    list_lanes: int = 0  # if a survey has listed each tile's blocks, how many lists a slot has


@dataclass(frozen=True)
class Features(Constant):
    """What is known at compile time about an attention call."""

    heads: int
    group: int
    qk_dim: int
    v_dim: int
    upcast: bool  # multiply in fp32: the interpreter gets bf16 products wrong
    k_scale_run: int  # query heads for each entry of the scale
    v_scale_run: int
    scoring: Constant  # for each optional field of `Scoring`, whether it is set
    tree: bool
    flat_mask: bool
    mask_bits: bool
    clear_padding: bool
    carry: bool
    invariant: bool
    dependent_launch: bool  # the merge kernel may start before this one ends


@dataclass(frozen=True)
class SurveySpec(Constant):
    """What is known at compile time about the survey of a mask."""

    rows: int
    keys: int = field()  # in a block
    group: int  # heads in a tile
    lanes: int  # lists for each slot
    fresh: bool
    tree: bool
    flat_mask: bool
    mask_bits: bool
    mask_cached: bool


@dataclass(frozen=True)
class Int4Spec(Constant):
    """What is known at compile time about a decode over a 4-bit cache."""

    kv_heads: int
    group: int
    layout: Int4Layout
    rows: int
    first_strip: int  # the rows in it. Any others make a second strip: see int4/sweep.py
    keys: int = field()  # in a block, which lies within one page
    open_keys: int  # the same for exact keys
    k_block: int  # a power of two that covers a quarter of the channels
    v_block: int
    stages: int
    subnormal: bool  # see `int4.to_half`
    upcast: bool
    softcap: bool
    dependent_launch: bool


@dataclass(frozen=True)
class ExpandSpec(Constant):
    """What is known at compile time about the keys that are expanded."""

    kv_heads: int
    k_dim: int
    v_dim: int
    page_size: int  # 0 without a page table
    fp8: Fp8 | None
    layout: Int4Layout  # used only with sealed pages
    k_scale_step: int  # from one head's scale to the next
    v_scale_step: int


@dataclass(frozen=True)
class HopperSpec(Constant):
    """What is known at compile time about a call of the Hopper kernel."""

    heads: int
    group: int
    qk_dim: int  # as the kernel multiplies them, with zeros in the columns past the next two
    v_dim: int
    qk_columns: int
    v_columns: int
    panel: int  # a power of two that divides qk_dim
    keys: int = field()  # in a block
    stages: int
    consumers: int  # warpgroups, each with 64 tokens of a tile
    registers: int  # for each thread of two consumers; the producer gets the rest
    staged: bool  # the output is written with TMA
    page_size: int  # 0 without a page table
    gather: bool  # keys and values are copied row by row
    fresh: bool
    window: bool  # some row may not see the first keys, as under a window or with ranges
    ranges: bool
    list_lanes: int  # as in `Part`. The lists then say all about which keys are seen
    softcap: bool
    alibi: bool
    carry: bool
    invariant: bool
    clear_padding: bool
    may_be_even: bool  # whether it takes `sequence_slots`: see hopper/schedule.py
