"""Text formatting for the terminal."""

import re
from collections.abc import Container, Sequence

# C0 and C1 controls, line separators and bidirectional overrides.
CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_control_characters(text: str, keep_newlines: bool = False) -> str:
    """Replace the characters that a terminal would interpret with their Python escapes."""
    if keep_newlines:
        return "\n".join(map(escape_control_characters, text.split("\n")))
    return CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def format_table(
    rows: Sequence[Sequence[str]], *, left_aligned: Container[int] = (0,), markdown: bool = False
) -> str:
    """Format `rows` of equal length as aligned columns, without a trailing newline.

    The columns whose indices are in `left_aligned` are left-aligned, and the others right-aligned.
    With `markdown`, the result is a Markdown table whose header is the first row.
    """
    rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    if markdown:
        rows = [[cell.replace("|", r"\|") for cell in row] for row in rows]
        rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [
            cell.ljust(widths[index]) if index in left_aligned else cell.rjust(widths[index])
            for index, cell in enumerate(row)
        ]
        lines.append(f"| {' | '.join(cells)} |" if markdown else "  ".join(cells).rstrip())
    return "\n".join(lines)
