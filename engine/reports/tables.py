"""Lays out the text tables of a summary, a plan and a trace."""

from collections.abc import Collection, Mapping, Sequence


def table(rows: Sequence[Mapping[str, str]], numbers: Collection[str], style: str = "plain") -> str:
    """Each row maps headings to cells. The columns named in `numbers` align right, and empty ones are left out.

    Cells stay text, since layer names come from users' files: none is parsed, and control codes are escaped.
    """
    from tabulate import tabulate  # only here, so that a bare checkout can run models without it

    headings = [heading for heading in (rows[0] if rows else ()) if any(row[heading] for row in rows)]
    cells = [[row[h] if row[h].isprintable() else ascii(row[h]) for h in headings] for row in rows]
    aligns = ["right" if heading in numbers else "left" for heading in headings]
    return tabulate(cells, headings, style, disable_numparse=True, colalign=aligns)
