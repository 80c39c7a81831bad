"""The simulated GPUs as back ends of the operations' tests."""

import gokern as gk
from gokern._runtime import _dtypes
from gokern._runtime._operand import Layout
from support.backends import Backend
from support.knobs import CAPABILITIES
from support.layouts import FORWARD, offset_of


class Simulated(Backend):
    """Arrays on the simulator, which holds a kernel to the very bytes of its call's views."""

    layouts = FORWARD

    def __init__(self, arch):
        super().__init__(f"sm_{arch}", f"sim:sm_{arch}")
        self.arch, self.marks = arch, []

    def upload(self, buffer):
        return gk.asarray(buffer, device=self.device)

    def download(self, memory):
        return gk.asnumpy(memory)

    def view(self, memory, like):
        return memory._view(Layout(_dtypes.code_of(like.dtype), like.shape, like.strides), offset_of(like))

    def made(self, result):
        return type(result) is gk.Array

    def to_numpy(self, array):
        return gk.asnumpy(array)

    def has(self, variant):
        return variant not in CAPABILITIES or self.arch // 10 in CAPABILITIES[variant]

    def require(self, variant):
        """It never skips. A call refuses a variant that the architecture lacks, which may be so for one family only."""


ARCHS = SM_75, SM_80, SM_90, SM_120 = tuple(map(Simulated, (75, 80, 90, 120)))


def simulated(cases, backends=ARCHS):
    """Return a GPU's cases for each back end that has their variant."""
    return [case.but(backend=sim) for case in cases for sim in backends if sim.has(case.variant)]


def tuned(case, **knobs):
    return case.but(variant=gk.variant(case.variant, **knobs))
