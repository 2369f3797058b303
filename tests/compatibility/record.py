"""The record of the public interface, and what counts as breaking it.

A line is `SUBJECT: FACT FACT ...`. Facts are compared as text, one by one, with two exceptions:
`name!` is something that callers must give, and `/name` something that they cannot give by name.
Either demand may be lifted, and neither may be added.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

# Each subject's facts, in the order in which they are written.
Interface = dict[str, list[str]]


def gather(entries: Iterable[tuple[str, Iterable[str]]]) -> Interface:
    interface: Interface = {}
    for subject, facts in entries:
        words = (fact.replace(" ", "") for fact in facts)
        interface[subject] = list(dict.fromkeys([*interface.get(subject, []), *words]))
    return interface


def read(path: Path) -> Interface:
    lines = (line.partition(":") for line in path.read_text().splitlines())
    return gather((subject, facts.split()) for subject, _, facts in lines)


def lines(interface: Interface) -> list[str]:
    return [" ".join([f"{subject}:", *interface[subject]]) for subject in sorted(interface)]


def _honours(current: str, recorded: str) -> bool:
    return any(
        current == form or (form.endswith("!") and current.startswith(form[:-1] + "="))
        for form in (recorded, recorded.removeprefix("/"))
    )


def breaks(recorded: Interface, current: Interface) -> Iterator[str]:
    for subject, promised in recorded.items():
        if (facts := current.get(subject)) is None:
            yield f"{subject}: is gone"
            continue
        for old in promised:
            if not any(_honours(fact, old) for fact in facts):
                yield f"{subject}: {old} is gone or changed"
        for fact in facts:
            if fact.endswith("!") and not any(_honours(fact, old) for old in promised):
                yield f"{subject}: {fact} is newly required"


def additions(recorded: Interface, current: Interface) -> Interface:
    new = {
        subject: [fact for fact in facts if fact not in recorded.get(subject, [])]
        for subject, facts in current.items()
    }
    return {subject: facts for subject, facts in new.items() if facts or subject not in recorded}


def explained(changelog: str) -> set[str]:
    """The subjects that the changelog's newest release marks with `<!-- breaks: SUBJECT -->`."""
    newest = changelog.partition("\n## ")[2].partition("\n## ")[0]
    return set(re.findall(r"<!-- breaks: (.+?) -->", newest))


def extend(path: Path, current: Interface, changelog: str = "") -> None:
    """Adds what is new, and takes a break only in a subject that the changelog explains."""
    replaced = explained(changelog)
    recorded = {subject: facts for subject, facts in read(path).items() if subject not in replaced}
    if found := list(breaks(recorded, current)):
        heading = "nothing was recorded, because CHANGELOG.md does not explain these breaks:"
        raise ValueError("\n".join([heading, *found]))
    path.write_text("\n".join(lines(gather([*recorded.items(), *current.items()]))) + "\n")
