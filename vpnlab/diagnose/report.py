"""Renders a diagnosis as JSON and as text."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from vpnlab.base.keys import without_keys
from vpnlab.base.text import one_line
from vpnlab.diagnose.alikes import ALIKES
from vpnlab.diagnose.answers import ANSWERS, UNKNOWN
from vpnlab.diagnose.decide import Diagnosis

FORMAT = 1


def as_table(diagnosis: Diagnosis) -> dict[str, Any]:
    answer, layers = ANSWERS[diagnosis.answer], diagnosis.layers
    alikes = [_look_alike(id, diagnosis) for id in dict.fromkeys(diagnosis.finding.alike)]
    return {
        "format": FORMAT,
        "answer": diagnosis.answer,
        "summary": diagnosis.summary,
        "evidence": _safe(diagnosis.finding.evidence),
        "alike": ["{cause}: {where}, `{command}` {sign}".format_map(each) for each in alikes],
        "look_alikes": alikes,
        "fine": _safe(f"{name}: {x.detail}" for name, x in layers.items() if x.result == "ok"),
        "fix": diagnosis.finding.fix or answer.fix.replace("NAME", diagnosis.interface or "NAME") or None,
        "also": [{"answer": each.answer, "evidence": _safe(each.evidence)} for each in diagnosis.also],
        "interface": diagnosis.interface,
        "target": diagnosis.target,
        "layers": {name: {"result": x.result, "detail": _safe([x.detail])[0]} for name, x in layers.items()},
        "notes": _safe(note for layer in layers.values() for note in layer.notes),
        "unseen": _safe(diagnosis.unseen),
        "answers": list(ANSWERS),
    }


def as_text(diagnosis: Diagnosis) -> str:
    table = as_table(diagnosis)
    lines = [f"{layer['result']:8} {name:10} {layer['detail']}" for name, layer in table["layers"].items()]
    lines += ["", f"Diagnosis: {table['answer']}. {table['summary']}"]
    parts = {
        "Evidence": table["evidence"],
        "What was fine": table["fine"] if diagnosis.answer == UNKNOWN else [],
        "From this machine, these look the same": table["alike"],
        "Usual fix": [table["fix"]] if table["fix"] else [],
        "Also found": [f"{each['answer']}: {each['evidence'][0]}" for each in table["also"]],
        "Notes": table["notes"],
        "Not seen": table["unseen"],
    }
    for heading, items in parts.items():
        lines += [f"{heading}:", *(f"  {one_line(item)}" for item in items)] if items else []
    return "\n".join(lines)


def _look_alike(id: str, diagnosis: Diagnosis) -> dict[str, str]:
    texts = asdict(ALIKES[id])
    return {"id": id, **{key: one_line(text.format_map(diagnosis.values)) for key, text in texts.items()}}


def _safe(texts: Iterable[str]) -> list[str]:
    """Make texts safe to print. The observations hold no key, but a rule's comment or a program's error could."""
    return [without_keys(one_line(text)) for text in texts]
