"""On the CPU, convolutions and the work between them become one op."""

import json

import pytest
import torch
import torch.nn.functional as F
from blocks import Layers, trained
from grids import slow
from harness import Definition, dynamic, error, on_target
from torch import nn
from torch.testing import FileCheck

import quantpass as qp
from quantpass import Recipe, calibrate
from quantpass.compiler.in_place import parts_in
from quantpass.errors import ModelError
from quantpass.runtime import image_kernels
from quantpass.runtime.image_ops import IMAGE_CHAIN, one_step
from quantpass.testing import emit

pytestmark = pytest.mark.real_sizes


def normed(*settings, **named):
    return nn.Sequential(nn.Conv2d(*settings, bias=False, **named), trained(nn.BatchNorm2d(settings[1])))


def resnet():
    def forward(m, x):
        x = F.max_pool2d(m.stem(x).relu(), 3, 2, 1)
        x = (m.last(m.middle(m.first(x).relu()).relu()) + m.shortcut(x)).relu()
        return F.adaptive_avg_pool2d((x + m.again(x)).relu(), 1).flatten(1)

    layers = {"first": normed(64, 64, 1), "middle": normed(64, 64, 3, 2, 1), "last": normed(64, 100, 1)}
    others = {"stem": normed(3, 64, 7, 2, 3), "shortcut": normed(64, 100, 1, 2), "again": normed(100, 100, 3, 1, 1)}
    return Layers(forward, **layers, **others).eval()


def mobilenet():
    def forward(m, x):
        x = F.relu6(m.stem(x))
        h = F.hardswish(m.depthwise(F.leaky_relu(m.widen(x))))
        return x + m.narrow(h * m.excite(m.squeeze(h.mean((2, 3), True)).relu()).sigmoid())

    layers = {"widen": normed(24, 120, 1), "depthwise": normed(120, 120, 5, 1, 2, groups=120)}
    layers |= {"squeeze": nn.Conv2d(120, 8, 1), "excite": nn.Conv2d(8, 120, 1), "narrow": normed(120, 24, 1)}
    return Layers(
        forward, stem=nn.Sequential(normed(3, 64, 3, 2, 1), normed(64, 24 * 2, 3), normed(48, 24, 1)), **layers
    ).eval()


def unet():
    def forward(m, x):
        shift, x = (x[:, 0, 0, :1] * m.time)[:, :, None, None], m.stem(x)
        low = m.down(F.avg_pool2d(x, 2)) + shift
        a, b = m.grouped(torch.cat([F.interpolate(low, scale_factor=2.0), x], 1)).chunk(2, 1)
        return m.out(F.silu(m.norm(torch.cat([b, a * b], 1)))) / 2, a

    layers = {"down": nn.Conv2d(64, 64, 3, 1, 1), "grouped": nn.Conv2d(128, 80, 3, 1, 1, groups=2)}
    layers |= {"norm": trained(nn.GroupNorm(8, 80)), "out": nn.Conv2d(80, 48, 3), "time": torch.rand(64)}
    return Layers(forward, stem=nn.Conv2d(3, 64, 3, 1, 1), **layers)


def chains(definition):
    return [json.loads(node.args[1])[0] for node in definition.units[0].calls(IMAGE_CHAIN)]


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (resnet, torch.float32),
        (mobilenet, torch.float32),
        (unet, torch.float32),
        slow(unet, torch.float16),
        (resnet, torch.bfloat16),
    ],
)
def test_a_network_is_one_chain_at_any_size(make, dtype):
    model, memory_format = make().to(dtype), torch.contiguous_format if dtype == torch.float32 else torch.channels_last

    def images(*shape):
        return dynamic(torch.randn(shape).to(dtype, memory_format=memory_format), [0, 2, 3])

    torch.set_num_threads(2)
    run, definition = on_target("cpu", model, images(2, 3, 28, 36)), Definition(model)
    for x in (images(2, 3, 28, 36), images(5, 3, 44, 20)):
        assert error(run(x), definition(x)) < 4e-3
        assert error(run(x), model(x)) < 0.03
        assert [each.stride() for each in run(x)] == [each.stride() for each in model(x)]
    assert len(chains(definition)) == 1
    assert "aten.convolution" not in definition.graphs["choose_kernels"]


def test_a_resnet_builds_no_kernel_and_keeps_no_fp32_between_its_blocks():
    program = emit(model := resnet(), x := torch.randn(2, 3, 32, 32), target="cpu")
    FileCheck().check_count("quantpass.image_kernel.default(", 1, exactly=True).run(program.source)
    assert "cpp_fused" not in program.source
    (definition := Definition(model))(x)
    steps = [(name, given.get("formula"), given.get("dtype", {}).get("dtype")) for name, given in chains(definition)[0]]
    assert steps == [
        ("convolve", "relu v0", "bfloat16"),
        ("pool", None, None),
        *[("convolve", "relu v0", None)] * 2,
        ("convolve", None, "bfloat16"),
        *[("convolve", "add v0 v1; relu v2", dtype) for dtype in ("bfloat16", None)],
        ("mean", None, "float32"),
    ]


@pytest.mark.parametrize("make", [resnet, slow(mobilenet), unet])
def test_an_image_has_the_same_bits_in_any_batch_on_any_threads(make):
    model, x = make(), torch.randn(40, 3, 92, 84)
    x[1] *= 1000
    x[2, 0, 5, 5] = torch.nan
    run = torch.compile(model, backend=qp.int8_backend)
    whole = torch.utils._pytree.tree_leaves(run(dynamic(x)))[0]
    assert whole.flatten(1).isnan().any(1).nonzero().flatten().tolist() == [2]
    torch.set_num_threads(2)
    for part in (slice(3, None), slice(0, 2), slice(37, None)):
        assert torch.equal(torch.utils._pytree.tree_leaves(run(dynamic(x[part].clone())))[0], whole[part])


def test_with_static_scales():
    model, x = resnet(), torch.randn(4, 3, 32, 32)
    recipe = calibrate(model, [x], Recipe(activations="static", smooth=0.5))
    x[1] *= 9
    x[2, 0, 0, 0] = torch.inf
    y, expected = on_target("cpu", model, x, recipe=recipe)(x), Definition(model, recipe)(x)
    assert y.isnan().any(1).tolist() == expected.isnan().any(1).tolist() == [False, False, True, False]
    assert error(y[[0, 1, 3]], expected[[0, 1, 3]]) < 4e-3
    assert error(y[::3], model(x)[::3]) < 0.03


def test_what_no_step_can_do_is_left_between_two_chains():
    def forward(m, x):
        h = m.a(x).relu()
        is_large, tokens, size = h > 1, h.flatten(2), h.shape[2] * h.shape[3]
        y = m.b(h.flip(2) * is_large + h.amax(2, True))
        return y, tokens.sum(2) / size, m.norm(F.interpolate(x, scale_factor=2.0).sin()), is_large

    model = Layers(forward, a=nn.Conv2d(64, 64, 3, 2), b=nn.Conv2d(64, 64, 3), norm=trained(nn.GroupNorm(4, 64)))
    definition, x = Definition(model), dynamic(torch.randn(2, 64, 15, 13), [0, 2, 3])
    assert all(error(a.float(), b.float()) < 0.3 for a, b in zip(definition(x), model(x), strict=True))
    assert error(definition(x)[2], model(x)[2]) < 1e-5
    assert [[name for name, _ in steps] for steps in chains(definition)] == [["convolve"], ["convolve"]]
    FileCheck().check_not("quantpass.group_norm").check_not("quantpass.upsample").run(
        definition.graphs["choose_kernels"]
    )


@pytest.mark.parametrize(
    "before",
    [
        lambda x: x.chunk(2)[0] * x.mean((2, 3)).chunk(2)[1][..., None, None],
        lambda x: torch.cat([torch.ones_like(x[:, :1]) * x[:, :1, :1, :1], x[:, 1:]], 1),
        lambda x: torch.cat([x[:, :60], x[:, :1] * torch.ones_like(x[:, :4])], 1),
        lambda x: x[:1] + torch.zeros_like(x),
        lambda x: x[0, 0, 0, 0] * torch.ones_like(x),
    ],
)
def test_inputs_that_are_split_or_spread(before):
    model, x = Layers(lambda m, x: m.layer(before(x)), layer=nn.Conv2d(64, 64, 3)), torch.randn(2, 64, 6, 6)
    assert 1e-3 < error(Definition(model)(x), model(x)) < 0.02


def test_a_package_holds_the_kernels(tmp_path):
    model, batch = unet(), {0: torch.export.Dim("batch")}
    path = qp.export(model, (torch.randn(2, 3, 8, 12),), tmp_path / "unet.pt2", dynamic_shapes=((batch,),))
    x = torch.randn(3, 3, 8, 12)
    assert error(tuple(torch._inductor.aoti_load_package(str(path))(x)), Definition(model)(x)) < 4e-3


@pytest.mark.by_definition
def test_compiling_in_place_takes_networks_of_convolutions_whole():
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(64, 256), nn.Linear(256, 64)) for _ in range(4)))
    model = Layers(lambda m, x: m.blocks(m.project(m.net(x)[..., None, None])[..., 0, 0]), blocks=blocks)
    model.net, model.project, model.patches = resnet(), nn.Conv2d(100, 64, 1), nn.Conv2d(64, 64, 2, 2)
    model.head = nn.Linear(64, 4096)
    expected = model(x := torch.randn(2, 3, 16, 16))
    assert list(parts_in(qp.compile(model))) == [*(f"blocks.{i}" for i in range(4)), "net", "project", "head"]
    assert 1e-3 < error(model(x), expected) < 0.05
    codec = Layers(lambda m, x: m.decoder(m.encoder(x)), encoder=resnet(), decoder=resnet())
    assert list(parts_in(qp.compile(codec))) == ["", "encoder", "decoder"]


def test_an_image_too_large_to_number_is_refused():
    with pytest.raises(ModelError, match="fewer than 1,073,741,824 pixels"):
        image_kernels.run(*one_step("upsample", x=torch.zeros(1, 1, 4096, 4096), factors=[8, 8]))
