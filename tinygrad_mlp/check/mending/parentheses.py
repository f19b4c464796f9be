"""Edits are spliced in with parentheses around every part. The needless ones are dropped at the end."""

import ast

OPEN, CLOSE = "\x02", "\x03"  # ours, as opposed to the person's


def held(text: str) -> str:
    return f"{OPEN}{text}{CLOSE}"


def runnable(text: str) -> str:
    return text.replace(OPEN, "(").replace(CLOSE, ")")


def unmarked(text: str) -> str:
    """Without any of our parentheses: to read its names, as it may no longer mean the same."""
    return text.replace(OPEN, "").replace(CLOSE, "")


def tidy(text: str) -> str:
    """Without those of our parentheses that change nothing."""
    meaning = _meaning(text)
    while (start := text.rfind(OPEN)) >= 0:
        end = text.index(CLOSE, start)
        before, inner, after = text[:start], text[start + 1 : end], text[end + 1 :]
        # Those of the person may have become needless too, as in `g * (1 - a)` without its `1 -`.
        is_all_there_is = after == ")" and before.endswith(("= (", "return (")) and "\n" not in text
        is_enclosed = before[-1:] + after[:1] == "()" and (inner.isidentifier() or is_all_there_is)
        options = [before[:-1] + inner + after[1:]] * is_enclosed
        options += [before + inner + after, f"{before}({inner}){after}"]
        text = next(option for option in options if _meaning(option) == meaning)
    return text


def _meaning(text: str) -> str | None:
    try:
        return ast.dump(ast.parse(runnable(text)))
    except SyntaxError:
        return None
