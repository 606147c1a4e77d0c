"""A sheet as one page that works offline. Its parts are in the folder `page`."""

import re
from base64 import b64encode
from collections.abc import Sequence
from graphlib import TopologicalSorter
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from string import Template

import msgspec
from msgspec.structs import replace

from panoptes.coding.rounds.store import Round
from panoptes.coding.sheets.rows import BlankSheetRow
from panoptes.core.codebook import NOTHING_APPLIES, UNCODABLE
from panoptes.core.messages import Image

_PARTS = files("panoptes.coding.sheets") / "page"
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(.+)";\n', re.MULTILINE)


def write_html(path: Path, round_: Round, rows: Sequence[BlankSheetRow]) -> None:
    style, script = _part("page.css"), _script()
    page = Template(_part("page.html")).substitute(
        style=style, style_hash=_hash(style), script=script, script_hash=_hash(script)
    )
    shown = {name for row in rows for name in row.images}
    # Not the whole codebook: its `mask`, and the families that a code is asked of, would unblind.
    sheet = {
        "coder": path.stem,
        "round": round_.name,
        "adjudicates": round_.kind == "adjudicator",
        "version": round_.codebook.version,
        "instructions": round_.codebook.instructions,
        "codes": [replace(code, families=(), turn=None) for code in round_.codebook.codes],
        "uncodable": UNCODABLE,
        "nothing_applies": NOTHING_APPLIES,
        "rows": rows,
        "images": {
            file.stem: Image(f"image/{file.suffix[1:]}", file.read_bytes()).url
            for file in path.with_name("images").glob("*")
            if file.stem in shown
        },
    }
    before, after = page.encode().split(b"SHEET_AS_JSON")
    with path.open("wb") as file:
        # With no < left in it, no response can end the element that holds the data.
        file.writelines([before, msgspec.json.encode(sheet).replace(b"<", b"\\u003c"), after])


def _script() -> str:
    """The modules joined into one, each after those it imports. They then share one scope."""
    names = sorted(part.name for part in _PARTS.iterdir() if part.name.endswith(".js"))
    sources = {name: _part(name) for name in names}
    imports = {name: _IMPORT.findall(source) for name, source in sources.items()}
    order = TopologicalSorter(imports).static_order()
    return "\n".join(_IMPORT.sub("", sources[name]) for name in order)


def _part(name: str) -> str:
    return (_PARTS / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return b64encode(sha256(source.encode()).digest()).decode()
