"""What programs may rely on. A change here must keep every earlier call working."""

import inspect

import pytest
from expecttest import assert_expected_inline

import quantpass
from quantpass import errors, testing
from quantpass.core import supported


def described(name, member):
    if not (inspect.isfunction(member) or inspect.isclass(member)) or member is quantpass.QuantizedTensor:
        return name
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(member).parameters.values()]
    return f"{name}{inspect.Signature(parameters)}"


def test_names_and_signatures():
    members = [(name, getattr(quantpass, name)) for name in quantpass.__all__]
    members += [(f"Recipe.{name}", getattr(quantpass.Recipe, name)) for name in ("save", "load")]
    members += [("testing.emit", testing.emit)]
    assert_expected_inline(
        "\n".join(described(name, getattr(member, "__func__", member)) for name, member in members),
        """\
Backend(recipe=<factory>)
QuantizedTensor
Recipe(dtype='int8', activations='dynamic', weight_scale='row', activation_scale='row', rotate=None, smooth=None, skip=(), overrides=<factory>, *, group_size=64, rounding='nearest', kv_cache=None, calibration=None)
Report(layers, offload=None, notes=(), graph_breaks=(), recompiles=(), without_graph=())
calibrate(model, batches, recipe=None)
compile(model, recipe=None, *, example_inputs=None, **options)
errors
explain(model, *args, recipe=None, **kwargs)
export(model, args, path, *, kwargs=None, dynamic_shapes=None, recipe=None, cpu_target='native')
fp8_backend
int8_backend
invalidate(model)
load(model, folder, *, device=None, budget=None, recipe=None)
offload(model, budget, device=None, folder=None)
quantize_(model, recipe=None, example_inputs=None)
quantize_program(exported, recipe=None)
save(model, folder, max_shard_size='5GB', format='quantpass')
tune(model, batches, *, max_kl=None, min_sqnr=None, max_bytes=None, recipe=None)
Recipe.save(self, path)
Recipe.load(cls, path)
testing.emit(model, args, *, target, recipe=None, kwargs=None)""",
    )


def test_errors():
    kinds = {name: kind for name, kind in vars(errors).items() if inspect.isclass(kind)}
    assert_expected_inline(
        "\n".join(f"{name}: {kind.__bases__[-1].__name__}" for name, kind in sorted(kinds.items())),
        """\
CacheError: OSError
CalibrationError: ValueError
CheckpointError: ValueError
ExportError: RuntimeError
ForkError: RuntimeError
GradientError: RuntimeError
MissingCompilerError: RuntimeError
ModelError: ValueError
OffloadError: RuntimeError
OptionError: ValueError
QuantpassError: Exception
RecipeError: ValueError
ShardingError: RuntimeError
UnsupportedDeviceError: RuntimeError
UnsupportedLibraryError: ImportError
UnsupportedTorchError: ImportError
WeightError: RuntimeError""",
    )


@pytest.mark.parametrize("version", ["2.10.1", "2.9.0+cpu", "2.17.0.dev20270101", "3.0.0"])
def test_an_unsupported_torch_is_named(version):
    supported.check_torch("2.11.0a0+git1234")
    supported.check_torch("2.16.9")
    with pytest.raises(ImportError, match=r"needs torch 2\.11 to 2\.16.*pip install 'torch>=2\.11,<2\.17'"):
        supported.check_torch(version)
