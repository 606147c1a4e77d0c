"""A sheet as one page that works offline."""

from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from string import Template

import msgspec

from panoptes.coding.rounds.store import Round
from panoptes.coding.sheets.rows import BlankSheetRow


def write_html(path: Path, round_: Round, rows: Sequence[BlankSheetRow]) -> None:
    style = _asset("page.css")
    script = _asset("work.js") + _asset("page.js")
    page = Template(_asset("page.html")).substitute(
        style=style, style_hash=_hash(style), script=script, script_hash=_hash(script)
    )
    # Not the whole codebook: its `mask` lists what coders must not see.
    sheet = {
        "coder": path.stem,
        "round": round_.name,
        "version": round_.codebook.version,
        "instructions": round_.codebook.instructions,
        "codes": round_.codebook.codes,
        "rows": rows,
    }
    before, after = page.encode().split(b"SHEET_AS_JSON")
    with path.open("wb") as file:
        # With no < left in it, no response can end the element that holds the data.
        file.writelines([before, msgspec.json.encode(sheet).replace(b"<", b"\\u003c"), after])


def _asset(name: str) -> str:
    return files("panoptes.coding.sheets").joinpath(name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return b64encode(sha256(source.encode()).digest()).decode()
