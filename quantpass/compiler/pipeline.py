"""The passes, in order."""

from collections.abc import Callable

from quantpass.graph.unit import Unit
from quantpass.passes.absorb_norms import absorb_norms
from quantpass.passes.adopt_convolutions import adopt_convolutions
from quantpass.passes.chain_images import chain_images
from quantpass.passes.chain_rows import chain_rows
from quantpass.passes.choose_kernels import choose_kernels
from quantpass.passes.decide import decide
from quantpass.passes.emit_codes import emit_codes
from quantpass.passes.expand_caches import expand_caches
from quantpass.passes.fold_batch_norms import fold_batch_norms
from quantpass.passes.fold_pre_scales import fold_pre_scales
from quantpass.passes.fuse_attention import fuse_attention
from quantpass.passes.fuse_gates import fuse_gates
from quantpass.passes.inline_small import inline_small
from quantpass.passes.keep_channels_last import keep_channels_last
from quantpass.passes.merge_siblings import merge_siblings
from quantpass.passes.rewrite import rewrite
from quantpass.passes.share_inputs import share_inputs
from quantpass.passes.split_weights import split_weights

PASSES: tuple[Callable[[Unit], None], ...] = (
    decide,  # First and alone, so that `explain` can report without rewriting.
    rewrite,
    keep_channels_last,
    share_inputs,  # Layers that now read the same codes are the siblings of the passes below.
    split_weights,  # From here on a layer's codes and scales are inputs, whether its weight is stored or not.
    adopt_convolutions,
    fold_batch_norms,
    chain_images,
    fold_pre_scales,  # While each norm and each layer is still a node of its own.
    fuse_gates,  # Before merging, which would take a gate and its partner as ordinary siblings.
    merge_siblings,
    absorb_norms,  # After sharing, when a norm has one quantizer to go into.
    fuse_attention,
    expand_caches,
    inline_small,  # After folding, which looks for a float layer as a matmul.
    emit_codes,  # After absorbing, since a quantize with a norm needs whole rows first.
    chain_rows,
    choose_kernels,  # Last, when each op has its final arguments and its epilogue.
)


def run_passes(unit: Unit, after_each: Callable[[str, Unit], None] | None = None) -> None:
    for apply in PASSES:
        apply(unit)
        if apply is not decide:  # Its decisions must stay valid for `rewrite`.
            unit.graph.eliminate_dead_code()
        if after_each is not None:
            after_each(apply.__name__, unit)
    unit.graph.lint()
    unit.module.recompile()
