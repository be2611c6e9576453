"""The page of `pcgmlm mask --html`: one file, with no script and nothing to fetch."""

import html
from collections.abc import Mapping
from typing import Any

from ..utils.display import printable

SHARE_NAMES = {"picked": "selected", "mask": "replaced by the mask", "random": "replaced at random", "itself": "kept"}
TITLE = "<title>What the collator does</title>"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 60rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
.picked { --ink: #444 } .mask { --ink: #005a9e; --wash: #dcecfa } .random { --ink: #a63c00; --wash: #fde6d8 }
.itself { --ink: #006b4c; --wash: #d8f3e9 } .special, .note { color: #666 }
.row { display: flex; flex-wrap: wrap; gap: .3rem .4rem; align-items: start; padding: .8rem 0;
       border-top: 1px solid #ddd; font: 14px/1.4 ui-monospace, monospace }
.row > span { unicode-bidi: isolate }
.selected { color: var(--ink); background: var(--wash); border-radius: 4px; padding: 0 .3rem; text-align: center }
.selected b { display: block; border-top: 1px solid var(--ink) }
table { width: 100%; border-collapse: collapse; overflow-wrap: normal }
th, td { padding: .3rem .5rem; text-align: right } th:first-child { text-align: left; color: var(--ink) }
td.chart { width: 40% } svg { display: block; width: 100%; height: 22px; overflow: visible; fill: var(--ink) }
"""


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _text(value: object) -> str:
    return html.escape(printable(value))


def _token(cell: Mapping[str, Any]) -> str:
    if cell["fate"] in ("plain", "special"):
        return f'<span class="{cell["fate"]}">{_text(cell["token"])}</span>'
    title = f"{SHARE_NAMES[cell['fate']]}; label {cell['label']}"
    content = f"{_text(cell['shown'])}<b>{_text(cell['token'])}</b>"
    return f'<span class="selected {cell["fate"]}" title="{title}">{content}</span>'


def _share(what: str, share: Mapping[str, Any]) -> str:
    measured, expected = percent(share["measured"]), percent(share["expected"])
    chart = (
        f'<svg role="img" aria-label="measured {measured}, expected {expected}">'
        f'<rect y="4" width="100%" height="14" fill="#eee"/>'
        f'<rect y="4" width="{percent(share["measured"] or 0)}" height="14"/>'
        f'<line x1="{expected}" x2="{expected}" y2="22" stroke="#000" stroke-width="2"/></svg>'
    )
    cells = f'<td>{measured}</td><td>{expected}</td><td class="chart">{chart}</td>'
    cells += f"<td>{share['count']:,} of {share['of']:,}</td>"
    return f'<tr class="{what}"><th>{SHARE_NAMES[what]}</th>{cells}</tr>'


def page(result: Mapping[str, Any]) -> str:
    settings = ", ".join(f"{name} {value}" for name, value in result["settings"].items())
    shares = "\n".join(_share(what, share) for what, share in result["shares"].items())
    rows = "\n".join(f'<div class="row">{"".join(map(_token, row))}</div>' for row in result["rows"])
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
{TITLE}<style>{_STYLE}</style></head><body>
<h1>What the collator does</h1>
<p class="note">{_text(settings)}</p>
<h2>Shares</h2>
<table><tr><th></th><th>measured</th><th>expected</th><th></th><th>tokens</th></tr>
{shares}</table>
<p class="note">A bar is the measured share, and its black line the expected one.</p>
<h2>Sequences</h2>
<p class="note">{len(result["rows"]):,} of {result["row_count"]:,}. A selected token shows the model's input above,
and its label below.</p>
{rows}
</body></html>
"""
