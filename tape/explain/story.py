"""Both passes as plain data for the page: a graph of cards, and one frame for each step."""

from typing import Any, TypeAlias

import numpy as np

from gradtape.explain import text
from gradtape.explain.faults import backward_fault, forward_fault
from gradtape.explain.layout import layout
from gradtape.explain.records import Record, Value
from gradtape.explain.steps import Contribution, Step, Steps
from gradtape.ops.op import Array
from gradtape.ops.tensor import NO_ID

Json: TypeAlias = dict[str, Any]

_ROWS, _COLUMNS = 12, 16  # of an array's top left corner, which is all that the page holds
_TITLE_ROOM = 13  # characters
_SIGNS = {"Add": "+", "Subtract": "-", "Multiply": "*", "Divide": "/", "Power": "**", "MatMul": "@"}


class Story:
    """`data` is what page.js draws. Frames and cards refer to pictures of arrays by position."""

    def __init__(self, steps: Steps, records: list[Record]) -> None:
        self._steps = steps
        self._pictures: list[Json] = []
        self._picture_of: dict[tuple[Any, ...], int] = {}
        self._cards: list[Json] = []
        self._card_of: dict[int, int] = {}  # by tensor id
        self._frames: list[Json] = []
        self._sources = {each for ids in steps.plan.sources for each in ids}

        shown = {record.number for record in records}
        self._start(len(records))
        for record in records:
            self._forward(record)
        self._seed()
        for step in steps.all:
            if step.operation.number in shown:
                self._backward(step)
        self._finish()
        self._mark_fault()
        places = layout([card["parents"] for card in self._cards])
        for card, (column, row) in zip(self._cards, places, strict=True):
            card.update(column=column, row=row)
        targets = ", ".join(x.name for x in self._values(steps.plan.targets))
        self.data = {
            "title": f"Gradient of {targets or 'a constant'}",
            "pictures": self._pictures,
            "cards": self._cards,
            "frames": self._frames,
        }

    def _start(self, count: int) -> None:
        total = len(self._steps.listing.records)
        said = f"The tape holds {text.counted(total, 'record')}"
        said += f", of which this page shows {count}." if count < total else "."
        notes = [["plain", f"{said} Values flow to the right, and gradients flow back."]]
        values = self._steps.listing.values.values()
        if any(x.array is None for x in values):
            notes.append(["plain", "Record with GradientTape(debug=True) to keep every value."])
        self._frame("start", "Before the first op", notes=notes)

    def _forward(self, record: Record) -> None:
        inputs = [self._card(x) for x in record.inputs if not x.is_literal]
        made = [self._card(x, record, inputs) for x in record.outputs]
        tiles: list[Any] = [
            self._tile(x.name, x.array, "value", x) for x in record.inputs if not x.is_literal
        ]
        tiles += ["→", *[self._tile(x.name, x.array, "value", x) for x in record.outputs]]
        edges = [[start, end] for start in inputs for end in made]
        self._frame("forward", record, cards=made, edges=edges, groups=[{"tiles": tiles}])

    def _seed(self) -> None:
        tiles, cards = [], []
        seeds: dict[int, Array] = {}
        for target, seed in zip(self._steps.plan.targets, self._steps.seeds, strict=True):
            seeds[target] = seeds.get(target, 0) + seed
        for x in self._values(list(seeds)):
            tiles.append(self._tile(f"∇{x.name}", seeds[x.id], "grad"))
            cards += self._set_gradient(x.id, seeds[x.id])
        said = "∇v says how the target changes with v. The pass starts from the target's own ∇."
        self._frame(
            "seed",
            "Seed the backward pass",
            cards=cards,
            groups=[{"tiles": tiles}],
            notes=[["plain", said]],
        )

    def _backward(self, step: Step) -> None:
        record = step.operation
        cards = [self._card_of[x.id] for x in record.outputs]
        if step.skipped:
            for card in cards:
                self._cards[card]["skipped"] = len(self._frames)
            notes = [["plain", f"Skipped, since {step.skipped}."]]
            self._frame("backward", record, cards=cards, notes=notes)
            return

        given = []
        for x, upstream in zip(record.outputs, step.upstreams, strict=True):
            if upstream is not None:
                self._set_gradient(x.id, upstream)
                given.append(self._tile(f"∇{x.name}", upstream, "grad"))
        groups = [{"caption": "Upstream", "tiles": given}]
        if step.saved:
            saved = [self._tile(x.name, x.array, "value", x) for x in step.saved]
            groups.append({"caption": "Saved for backward", "tiles": saved})
        edges, notes = [], [["kink", f"Kink: {step.kink}."]] if step.kink else []
        for each in step.contributions:
            groups.append(self._contribution(each, notes))
            edges += [
                [to, card] for to in self._set_gradient(each.input.id, each.total) for card in cards
            ]
        self._frame(
            "backward",
            record,
            cards=cards,
            edges=edges,
            groups=groups,
            notes=notes,
            rule=step.rule_source,
        )

    def _contribution(self, each: Contribution, notes: list[list[str]]) -> Json:
        name, before = each.input.name, each.before
        tiles: list[Any] = []
        if each.raw is not None:
            tiles += [self._tile("from the rule", each.raw, "grad"), "Σ →"]
            notes.append(["plain", f"{name} was broadcast, so its copies add up: {each.summing}."])
        if before is not None:
            tiles += [self._tile("new", each.value, "grad"), "+"]
            tiles += [self._tile("so far", before, "grad"), "="]
            notes.append(["plain", f"{name} is used more than once, so its gradients add."])
        if each.cleared:
            what = f"{text.counted(each.cleared, 'element')} with no finite slope"
            notes.append(["kink", f"The program discards {what}, so ∇ is 0 there."])
        tiles.append(self._tile(f"∇{name}", each.total, "grad"))
        caption = f"∇{name} += {each.formula}"
        if each.arithmetic and not each.input.shape and each.raw is None:
            caption += f" = {each.arithmetic}"
        return {"caption": caption, "code": True, "tiles": tiles}

    def _finish(self) -> None:
        tiles, cards, notes = [], [], []
        for ids, result in zip(self._steps.plan.sources, self._steps.results, strict=True):
            name = next((x.name for x in self._values(ids)), "A variable that was never read")
            if result is None:
                notes.append(["plain", f"{name} has no path to the target, so it gets None."])
                continue
            tiles.append(self._tile(f"∇{name}", result._value, "grad"))
            cards += [self._card_of[each] for each in ids if each in self._card_of]
            if len(ids) == 1:  # in part of a tape, more may have arrived from records not shown
                self._set_gradient(ids[0], result._value)
        self._frame("result", "The gradients", cards=cards, groups=[{"tiles": tiles}], notes=notes)

    def _mark_fault(self) -> None:
        steps = self._steps
        phase, fault = "forward", forward_fault(steps.listing, steps.plan)
        if fault is None:
            phase, fault = "backward", backward_fault(steps)
        if fault is None:
            return
        number = fault.record.number if fault.record else None
        said = fault.message.splitlines()[0] + (f" See #{number}." if fault.record else "")
        for frame in self._frames[0], self._frames[-1]:
            frame["notes"].append(["fault", said])
        for position, frame in enumerate(self._frames):
            if frame["phase"] == phase and frame.get("number") == number:
                frame["notes"].append(["fault", fault.message.splitlines()[0]])
                for card in frame["cards"]:
                    self._cards[card]["fault"] = position

    def _frame(self, phase: str, subject: Record | str, **content: Any) -> None:
        frame: Json = {"phase": phase, "cards": [], "edges": [], "groups": [], "notes": []}
        if isinstance(subject, str):
            frame["heading"] = subject
        else:
            frame.update(heading=subject.equation, number=subject.number)
            frame["line"] = subject.line and [subject.line.place, subject.line.text]
        self._frames.append(frame | content)

    def _card(self, x: Value, record: Record | None = None, parents: Any = ()) -> int:
        """A value's card. A constant gets a new one at each use, beside the op that reads it."""
        if x.id in self._card_of:
            return self._card_of[x.id]
        if x.id != NO_ID:
            self._card_of[x.id] = len(self._cards)
        role = "constant" if x.id == NO_ID else "source" if x.id in self._sources else "input"
        self._cards.append(
            {
                "name": x.name,
                "detail": _short_form(x.name, record) if record else role,
                "role": "op" if record else role,
                "parents": list(parents),
                "value": self._picture(x.array, x),
                "born": len(self._frames) if record else 0,
                "gradients": [],  # (frame, picture), for each time that the gradient changes
            }
        )
        return len(self._cards) - 1

    def _set_gradient(self, tensor_id: int, gradient: Array) -> list[int]:
        """Show a gradient from the coming frame on. Returns the card, if there is one."""
        if tensor_id not in self._card_of:
            return []
        card = self._card_of[tensor_id]
        self._cards[card]["gradients"].append([len(self._frames), self._picture(gradient)])
        return [card]

    def _values(self, ids: list[int]) -> list[Value]:
        known = self._steps.listing.values
        return [known[each] for each in ids if each in known]

    def _tile(self, label: str, array: Array, kind: str, like: Value | None = None) -> Json:
        return {"label": label, "kind": kind, "picture": self._picture(array, like)}

    def _picture(self, array: Array, like: Value | None = None) -> int:
        """Where an array's shape, range and top left corner are among the pictures."""
        corner: Array
        if array is None and like is not None:
            shape, facts, corner = like.shape, ["not kept"], np.zeros(0)
        else:
            array = np.asarray(array)
            shape, facts, corner = array.shape, text.summary(array) or ["empty"], _corner(array)
            facts += ["corner shown"] * (corner.size < array.size)
        key = shape, *facts, corner.dtype, corner.tobytes()
        if key not in self._picture_of:
            self._picture_of[key] = len(self._pictures)
            rows = [" ".join(map(text.number, row)) for row in corner.tolist()]
            self._pictures.append({"shape": shape, "facts": facts, "rows": rows})
        return self._picture_of[key]


def _corner(array: Array) -> Array:
    if array.size == 0:
        return np.zeros(0)
    first_matrix = array[(0,) * (array.ndim - 2)] if array.ndim > 2 else np.atleast_2d(array)
    return first_matrix[:_ROWS, :_COLUMNS]


def _short_form(name: str, record: Record) -> str:
    """What follows a name on its card: the expression if that fits, and else the op."""
    names = [x.name for x in record.inputs]
    if record.op_name in _SIGNS:
        expression = f" {_SIGNS[record.op_name]} ".join(names)
    else:
        expression = f"{record.op_name}({', '.join(names)})"
    return f"= {expression}" if len(name + expression) <= _TITLE_ROOM else record.op_name
