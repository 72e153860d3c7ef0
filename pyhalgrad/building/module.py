"""The build step behind `pyhalgrad_add_module`."""

import inspect
import os
import pickle
import re
import shutil
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..codegen.c_values import c_string
from ..codegen.toolchain import HOST_SOURCES, NATIVE, include_directories
from ..frontend import generators
from . import c_library, objects
from .halide_runtime import write_halide_runtime
from .variants import Exported

_HERE = Path(__file__).parent


def _pairs(words: Iterable[str]) -> dict[str, str]:
    return {name: value for name, _, value in (word.partition("=") for word in words)}


def _read_pipelines(args: Namespace) -> Iterator[Exported]:
    params = _pairs(args.params)
    shapes = {name: tuple(map(int, text.split("x"))) for name, text in _pairs(args.shapes).items()}
    classes: list[type] = []
    for path in args.generators:
        if not (found := generators.load_generators(path)):
            raise ValueError(f"{path} has no @hl.generator class")
        classes += found.values()
    declared = {generator: generators.declarations(generator) for generator in classes}
    known = {name for members in declared.values() for name in members}
    for keyword, names in (("PARAMS", params), ("SHAPES", shapes), ("IMAGES", args.images)):
        if unknown := [name for name in names if name not in known]:
            raise ValueError(
                f"{keyword}: no generator has '{unknown[0]}'; they have {', '.join(sorted(known))}"
            )
    for generator, members in declared.items():
        settings = {name: value for name, value in params.items() if name in members}
        source = generators.from_generator(generator, settings)
        if not re.fullmatch(r"[A-Za-z_]\w*", source.name, re.ASCII):
            raise ValueError(f"the generator name {source.name!r} is not an identifier in C")
        documentation = inspect.cleandoc(generator.__mro__[1].__doc__ or "")
        images = tuple(port.name for port in source.inputs if port.name in args.images)
        yield Exported(source, documentation, args.relax, shapes, images if args.images else None)


def _write_extension(name: str, pipelines: Iterable[Exported], path: Path) -> None:
    data = pickle.dumps([(p.source, p.relax, p.images, p.documentation or None) for p in pipelines])
    lines = [
        f"#define NAME {c_string(name)}",
        f"#define INIT PyInit_{name}",
        (_HERE / "extension.h").read_text(),
        f"static const unsigned char pickled[] = {c_library.c_bytes(data)};",
        "static const char *operators(Py_ssize_t *size) {",
        "    *size = sizeof pickled;",
        "    return (const char *)pickled;",
        "}\n",
    ]
    path.write_text("\n".join(lines))


def _write_depfile(work: Path) -> None:
    """Everything imported so far: the generators' own modules, and the compiler."""
    files = {getattr(module, "__file__", None) for module in list(sys.modules.values())}
    sources = [*filter(None, files), *NATIVE.glob("*.[ch]"), *_HERE.glob("*.[ch]")]
    paths = [work / "module.c", *sorted(os.path.abspath(p) for p in sources if os.path.isfile(p))]
    target, *rest = (re.sub(r"([ #])", r"\\\1", str(p)).replace("$", "$$") for p in paths)
    (work / "imports.d").write_text(f"{target}: " + " \\\n  ".join(rest) + "\n")


def build_module(args: Namespace, scratch: Path) -> None:
    pipelines = list(_read_pipelines(args))
    functions = [f for pipeline in pipelines for f in pipeline.c_functions()]
    names = c_library.exported(args.name, functions)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"two functions of {args.name} would be called '{repeated[0]}'")
    groups = {f"{f.name}, for C": [v.graph.structure for v in f.variants] for f in functions}
    groups |= {f"{p.source.name}, for Python": p.python_programs() for p in pipelines}
    compiled = objects.compile_programs(groups, args.targets, scratch)

    runtime = [scratch / "halide_runtime.o"]
    write_halide_runtime(str(runtime[0]))
    runtime += [objects.compile_c(source, scratch, "-O2") for source in HOST_SOURCES]
    tables = scratch / "tables.c"
    tables.write_text(c_library.write_library(args.name, functions, args.targets, compiled))
    library = [
        objects.compile_c(path, scratch, "-O2", f"-I{_HERE}")
        for path in (tables, _HERE / "library.c")
    ]
    in_c = {
        objects.symbol_of(v.graph.structure, t)
        for f in functions
        for v in f.variants
        for t in args.targets
    }

    # Each has a private copy of the runtime, so that it can share a process with other Halide code.
    for output, symbols, extra, public in (
        ("programs.o", compiled, [], ["phg_program_*"]),
        ("library.o", in_c, library, names),
    ):
        parts = (path for symbol in sorted(symbols) for path in compiled[symbol].objects)
        objects.merge([*parts, *runtime, *extra], scratch / "merged.o")
        keep = (f"--keep-global-symbol={symbol}" for symbol in public)
        objects.run(args.objcopy, "--wildcard", *keep, scratch / "merged.o", args.work / output)

    for header in (_HERE / "pyhalgrad.h", include_directories()[1] / "HalideRuntime.h"):
        shutil.copyfile(header, args.folder / header.name)
    header_text = c_library.write_header(args.name, functions)
    (args.folder / f"{args.name}.h").write_text(header_text, encoding="utf-8")
    _write_extension(args.name, pipelines, args.work / "module.c")
    _write_depfile(args.work)
