"""Takes each family of torchvision and timm through `quantpass.compile` at two image sizes, as far as the passes.

`make sweep-vision` runs it. A family's smallest member is built from its config, with random weights. The graphs run
node by node, with our ops as plain PyTorch.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import multiprocessing
import sys
import warnings

import timm
import torch
import torchvision
from harness import without_kernels
from torch._dynamo.utils import counters
from torch.utils import _pytree as pytree

import quantpass as qp
from quantpass.core import formats, numerics, processor

MOST_PARAMETERS = 500e6
PASSED, FAILED, UNBUILDABLE = "passed", "FAILED", "its library cannot build and run it within the limit"


def families():
    """The names of each family's members, under its library and the module that defines them."""
    found = collections.defaultdict(list)
    for name in torchvision.models.list_models():
        module = torchvision.models.get_model_builder(name).__module__.removeprefix("torchvision.models.")
        if not module.startswith("quantization."):  # These are other families again, with stubs.
            found["torchvision", module].append(name)
    for module in timm.list_modules():
        found["timm", module] = timm.list_models(module=module)
    return {key: names for key, names in found.items() if names}


def build(library, family, name):
    if library == "timm":
        return timm.create_model(name)
    settings = {"weights_backbone": None} if family.startswith(("detection", "segmentation")) else {}
    if family.startswith("detection") and "ssd" not in family:  # They would enlarge each image, to 800 pixels.
        settings |= {"min_size": 96, "max_size": 128}
    if family.endswith("rcnn"):
        settings |= {"rpn_post_nms_top_n_test": 8}
    return torchvision.models.get_model(name, **settings)


def smallest(library, family, names):
    sizes = {}
    for name in sorted(names, key=lambda name: not any(word in name for word in ("tiny", "small", "nano")))[:6]:
        with contextlib.suppress(Exception), torch.device("meta"):
            sizes[name] = sum(weight.numel() for weight in build(library, family, name).parameters())
    name = min(sizes, key=sizes.get, default=names[0])
    if sizes.get(name, 0) > MOST_PARAMETERS:
        raise ValueError(f"{name} has {sizes[name]:,} parameters")
    return name, build(library, family, name).eval()


def inputs(model, family, batch, side):
    if family.startswith("video"):
        return (torch.rand(batch, 3, 16, side, side),)
    images = torch.rand(batch, getattr(model, "pretrained_cfg", {}).get("input_size", (3,))[0], side, side)
    return (images, images.flip(2)) if family.startswith("optical_flow") else (images,)


def calls_for(model, family):
    """Two sizes of image that the float model takes. A model of one fixed size gets two sizes of batch."""
    own = getattr(model, "pretrained_cfg", {}).get("input_size", (3, 224, 224))[-1]
    calls = []
    for side in dict.fromkeys((64, 96, 128, 160, own, 224, 256)):
        with contextlib.suppress(Exception):
            args = inputs(model, family, 1, side)
            calls.append((args, model(*args)))
        if len(calls) == 2:
            return calls, False
    args = inputs(model, family, 2, calls[0][0][0].shape[-1])
    return [*calls, (args, model(*args))], True


@torch.no_grad()
def outcome(case):
    """A verdict, and its detail."""
    (library, family), names = case
    torch.manual_seed(0)
    torch._dynamo.reset()
    counters.clear()
    try:
        name, model = smallest(library, family, names)
        calls, is_fixed = calls_for(model, family)
    except Exception as failure:
        return UNBUILDABLE, repr(failure)[:100]
    try:
        with without_kernels():
            qp.compile(model)
            for args, expected in calls:
                for ours, theirs in zip(*map(pytree.tree_leaves, (model(*args), expected)), strict=True):
                    assert ours.shape[1:] == theirs.shape[1:]  # A detector may find another number of boxes.
                    assert ours.isfinite().all() or not theirs.isfinite().all()
    except Exception as failure:
        return FAILED, f"{name}: {failure!r}"[:400]
    return PASSED + " at its one image size" * is_fixed, f"{name}, {counters['stats']['unique_graphs']} graphs"


def quick_product(codes, scales, row_offsets, weight, weight_scales, bias, format):
    """The definition sums in float64, which would take most of the time."""
    y = formats.of_rows(codes.dtype, format).decode(codes) @ format.decode(weight).t() * weight_scales
    return (y if scales is None else y * scales[:, None]) + (0 if bias is None else bias.float())


def prepare_worker():
    numerics.scaled_mm = quick_product
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="such as resnet (default: all)")
    parser.add_argument("--jobs", type=int, default=processor.usable_cores())
    options = parser.parse_args()
    cases = [case for case in families().items() if case[0][1] in options.families or not options.families]
    counts, context = collections.Counter(), multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(options.jobs, context, prepare_worker) as pool:
        for ((library, family), _), (verdict, detail) in zip(cases, pool.map(outcome, cases), strict=True):
            counts[library, verdict] += 1
            print(library, family, verdict, detail, sep=": ", flush=True)
    for (library, verdict), count in sorted(counts.items()):
        print(f"{library}: {count} {verdict}")
    verdicts = {verdict for _, verdict in counts}
    sys.exit(FAILED in verdicts or verdicts <= {UNBUILDABLE})


if __name__ == "__main__":
    main()
