"""Reads the files in a device's kernels/ folder."""

import functools
from importlib import resources

import jinja2


@functools.cache
def kernel_source(package: str, name: str) -> str:
    return (resources.files(package) / "kernels" / name).read_text(encoding="utf-8")


@functools.cache
def kernel_template(package: str, name: str) -> jinja2.Template:
    loader = jinja2.FunctionLoader(lambda file: kernel_source(package, file))
    settings = jinja2.Environment(loader=loader, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
    return settings.get_template(name)
