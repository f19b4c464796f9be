"""What was changed, as sentences."""

from tinygrad_mlp.autograd.records import operands
from tinygrad_mlp.check.diagnosis.names import Names, step_name
from tinygrad_mlp.check.diagnosis.search import Change
from tinygrad_mlp.check.diagnosis.sites import Site
from tinygrad_mlp.check.report import listed


def story(changes: list[Change], names: Names | None) -> str:
    """A mistake that was repeated is told once."""
    alike: dict[str, list[Change]] = {}
    for change in changes:
        alike.setdefault(change.text, []).append(change)
    sentences = []
    for first, *repeats in alike.values():
        text = first.text
        if names is not None and first.site is not None:
            text = _at_a_site(first, first.site, names)
        elif first.results:
            text = text.format(d=first.mends[0].label, has=first.mends[0].hand.shape, due=first.due)
        sentences.append(
            text + (f"; likewise for {listed([c.mends[0].label for c in repeats])}" if repeats else "")
        )
    return ". Also, ".join(sentences) + "."


def _at_a_site(change: Change, site: Site, names: Names) -> str:
    out = site.scene.backward.end_of_layer(site.node) if site.step == "matmul" else site.node
    meant = {"x": site.parent, "out": out, "used": change.used}
    if "{other}" in change.text:
        meant["other"] = operands(site.node)[site.other_position]
    words = {key: names.of(value) for key, value in meant.items() if f"{{{key}}}" in change.text}
    parent, first = names.here(site.parent), change.mends[0].label
    known = names.of(parent) if parent in names.given or parent in names.backward.run.origins else None
    step = (
        "activation" if site.step in ("function", "multiply") and site.is_activation else step_name(site.node)
    )
    dx = f"d{known}" if known else f"the gradient on its way to {first}"
    text = change.text.format(step=step, dx=dx, prime="σ'" if step == "sigmoid" else f"{step}'", **words)
    if not (words or known or names.line_of(site.node) or site.is_penalty or "{dx}" in change.text):
        text += f", on the way to {first}"
    if len(change.sites) > 1:
        text += f", in {len(change.sites)} places"
    aside = "; ".join(filter(None, [names.legend(" ".join(words.values())), names.line_of(site.node)]))
    return f"{text} ({aside})" if aside else text
