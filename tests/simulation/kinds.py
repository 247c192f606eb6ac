"""Which kind of history each seed plays."""

from simulation.errors import ErringModels, ErringPlans, ErringPrograms
from simulation.history import History
from simulation.models import ModelHistory
from simulation.plans import PlanHistory
from simulation.undoing import UndoHistory

# By the seed's remainder after division by 20. Any other is of programs, and the bank never errs.
_REMAINDERS = {
    ModelHistory: (3, 5, 15),
    PlanHistory: (9,),
    UndoHistory: (19,),
    ErringPrograms: (1, 11),
    ErringModels: (7, 13),
    ErringPlans: (17,),
}


def kind_of(seed):
    return next((kind for kind, own in _REMAINDERS.items() if seed % 20 in own), History)


def history_of(seed, echo=None):
    return kind_of(seed)(seed, echo)
