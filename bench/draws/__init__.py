"""Seeded random problems for cliffs.py. Each module's DRAWERS has a function for each operator."""

from draws import attention, elementwise, matrix, movement, pairformer, reductions, training
from draws.problem import Draw, Drawer, Problem

DRAWERS: dict[str, Drawer] = {
    op: drawer
    for module in (attention, elementwise, matrix, movement, pairformer, reductions, training)
    for op, drawer in module.DRAWERS.items()
}


def draw(op: str, seed: int, number: int, most_elements: int) -> Problem:
    """The same arguments give the same problem, whatever else is drawn."""
    random = Draw(f"{seed} {op} {number}")
    while True:
        problem = DRAWERS[op](random, op)
        if problem.fits(most_elements) or not random.shrink():
            return problem
