"""Reads the files in a device's kernels/ folder."""

import functools
from importlib import resources

import jinja2


@functools.cache
def kernel_source(package: str, name: str) -> str:
    return (resources.files(package) / "kernels" / name).read_text(encoding="utf-8")


@functools.cache
def kernel_template(package: str, name: str) -> jinja2.Template:
    source = kernel_source(package, name)
    return jinja2.Template(source, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
