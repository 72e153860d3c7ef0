"""Tables of Halide's serialised form, laid out by src/halide_ir.fbs at tag v21.0.0."""

from __future__ import annotations

from typing import Any

from flatbuffers import encode, number_types, packer
from flatbuffers.table import Table

from ..ir.types import BOOL, Type

# The members of the schema's Expr union, in order from 1.
EXPR_KINDS = [
    "None", "IntImm", "UIntImm", "FloatImm", "StringImm", "Cast", "Reinterpret", "Add", "Sub",
    "Mul", "Div", "Mod", "Min", "Max", "EQ", "NE", "LT", "LE", "GT", "GE", "And", "Or", "Not",
    "Select", "Load", "Ramp", "Broadcast", "Let", "Call", "Variable", "Shuffle", "VectorReduce",
    "Undefined",
]  # fmt: skip

# The fields that are read, by slot. A union takes two slots, and is named by its first.
_SLOTS = {
    "Pipeline": {"funcs": 0, "output_names": 1, "requirements": 2, "buffers": 7},
    "Func": {"name": 0, "args": 5, "init": 7, "updates": 8, "extern_name": 12},
    "Definition": {"predicate": 1, "values": 3, "args": 5, "schedule": 7},
    "StageSchedule": {"rvars": 0},
    "ReductionVariable": {"name": 0, "min": 1, "extent": 3},
    "Buffer": {"name": 1, "type": 2, "dims": 4, "data": 5},
    "BufferDimension": {"min": 0, "extent": 1, "stride": 2},
    "Type": {"code": 0, "bits": 1},
    "Assert": {"condition": 0, "message": 2},
    "Imm": {"value": 0, "type": 1},
    "Cast": {"value": 0, "type": 2},
    "Let": {"name": 0, "value": 1, "body": 3},
    "Call": {"name": 0, "args": 1, "kind": 3, "func": 4, "component": 5, "image": 6, "type": 8},
    "Variable": {"name": 0, "type": 1},
}
_NUMBERS = {
    "u8": number_types.Uint8Flags,
    "i32": number_types.Int32Flags,
    "i64": number_types.Int64Flags,
    "u64": number_types.Uint64Flags,
    "f64": number_types.Float64Flags,
}


class Record:
    """One table. `kind` is its name in the schema."""

    def __init__(self, data: bytes, position: int, kind: str) -> None:
        self.table, self.kind = Table(data, position), kind

    @classmethod
    def root(cls, data: bytes) -> Record:
        return cls(data, encode.Get(packer.uoffset, data, 0), "Pipeline")

    def _offset(self, field: str | int, shift: int = 0) -> int:
        if isinstance(field, str):
            layout = "Imm" if self.kind.endswith("Imm") else self.kind
            field = _SLOTS["Cast" if layout == "Reinterpret" else layout][field]
        return self.table.Offset(4 + 2 * (field + shift))

    def _child(self, position: int, kind: str) -> Record:
        return Record(self.table.Bytes, self.table.Indirect(position), kind)

    def _elements(self, offset: int, width: int = 4) -> range:
        start = self.table.Vector(offset) if offset else 0
        return range(start, start + width * (offset and self.table.VectorLen(offset)), width)

    def number(self, field: str | int, kind: str, shift: int = 0) -> Any:
        offset = self._offset(field, shift)
        return self.table.Get(_NUMBERS[kind], self.table.Pos + offset) if offset else 0

    def text(self, field: str) -> str:
        offset = self._offset(field)
        return self.table.String(self.table.Pos + offset).decode() if offset else ""

    def texts(self, field: str) -> list[str]:
        return [self.table.String(at).decode() for at in self._elements(self._offset(field))]

    def raw(self, field: str) -> bytes:
        span = self._elements(self._offset(field), 1)
        return self.table.Bytes[span.start : span.stop]

    def record(self, field: str, kind: str) -> Record:
        return self._child(self.table.Pos + self._offset(field), kind)

    def records(self, field: str, kind: str, shift: int = 0) -> list[Record]:
        return [self._child(at, kind) for at in self._elements(self._offset(field, shift))]

    def expr(self, field: str | int) -> Record:
        kind = EXPR_KINDS[self.number(field, "u8")]
        return self._child(self.table.Pos + self._offset(field, 1), kind)

    def has(self, field: str) -> bool:
        return EXPR_KINDS[self.number(field, "u8")] not in ("None", "Undefined")

    def exprs(self, field: str) -> list[Record]:
        positions = self._elements(self._offset(field, 1))
        kinds = (EXPR_KINDS[tag] for tag in self.raw(field))
        return [self._child(at, kind) for at, kind in zip(positions, kinds, strict=True)]

    def type(self) -> Type:
        record = self.record("type", "Type")
        code, bits = record.number("code", "u8"), record.number("bits", "u8")
        if code > 2:
            raise ValueError("handles and bfloat16 are not supported in a pipeline")
        return BOOL if bits == 1 else Type("iuf"[code], bits)
