from collections.abc import Iterator

from ...config.options import EXPORT_FORMATS, Values
from ...utils.display import aligned, printable
from ..parser import Options, Parser


def configure(parser: Parser) -> None:
    parser.add_argument("model", help="A masked LM, an encoder or a classifier.")
    parser.add_argument("directory", help="Where to write it.")
    parser.add_argument("--overwrite", action="store_true", help="Replace a model that is there.")
    parser.add_argument(
        "--format",
        choices=EXPORT_FORMATS,
        default=EXPORT_FORMATS[0],
        help="transformers (the default), onnx, or wheel: a package that installs without torch.",
    )
    parser.add_argument("--name", help="What a wheel's package is called. By default, as the model's folder.")
    parser.add_argument("--package_version", default="1.0.0", help="A wheel's version. By default 1.0.0.")
    parser.add_argument(
        "--backend", default="onnx", help="What runs a wheel's model: onnx (the default), or kernels, which are faster."
    )
    parser.add_argument("--int8", action="store_true", help="Quantize the ONNX model, apart from layers that suffer.")
    parser.add_argument("--check_file", help="Your own texts, to check int8 on. By default, built-in English.")


def run(options: Options) -> Values:
    from ...commands.export.command import export

    result = export(**options)
    return {"architecture": result, "directory": options["directory"]} if isinstance(result, str) else result


def _checks(result: Values) -> Iterator[str]:
    table = [["runtime", "largest difference", "size", f"latency for {result['timed_length']} tokens"]]
    for each in result["runtimes"]:
        difference = "" if each["name"] == "pytorch" else f"{each['max_difference']:.1e}"
        table.append([each["name"], difference, f"{each['size_bytes'] / 1e6:,.2f} MB", f"{each['latency_ms']:,.2f} ms"])
    yield from aligned(table)
    lengths = result["checked_lengths"]
    yield f"Checked {result['output']} against PyTorch on {lengths[0]} to {lengths[-1]} tokens, padded and not"
    if found := result.get("int8"):
        kept = f"{len(found['float32_layers'])} of {found['layers']} linear layers stay float32"
        yield f"On {found['texts']} texts, int8 is {found['disagreement']:.2%} from PyTorch's answers; {kept}"


def lines(result: Values) -> Iterator[str]:
    package = result.get("package")
    form = "for the kernels" if package else "that needs only transformers"
    if "runtimes" in result:
        yield from _checks(result)
        form = f"as {result['runtimes'][-1]['name']}"
    yield f"Wrote a {result['architecture']} {form} to {printable(result.get('wheel', result['directory']))}"
    if package:
        yield f"Install it with pip, and then: import {package}; {package}.load().predict(text)"
