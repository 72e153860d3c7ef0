"""A placed stage, with all that is settled about it on the way to a plan."""

from dataclasses import dataclass, field

from ..ir.bounds import ranges_of
from ..ir.expr import TRUE, Expr
from ..ir.func import Box, Func, Range
from .drafts import DraftStage
from .plan import Vectors


@dataclass(eq=False)
class Body:
    stage: DraftStage
    funcs: list[Func]  # with their inlining done
    vectors: Vectors
    measuring: Vectors = field(default_factory=Vectors)  # with which a scatter finds its patch
    has_border: bool = False  # along its vectors
    in_place: bool = False  # it folds margins within the stages that it reads
    reader: "Body | None" = None  # the stage in whose registers it is computed
    ahead: list[Expr] = field(default_factory=list)  # reads that it prefetches
    whole: Box = ()  # for the whole image; the next three are for one tile
    box: Box = ()
    domain: Box = ()
    condition: Expr = TRUE  # whether the tile needs it at all

    @property
    def whole_ranges(self) -> dict[Expr, Range]:
        return ranges_of(self.whole, self.funcs[0].domain)
