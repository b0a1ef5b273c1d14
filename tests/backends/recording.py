"""The kernels that a public call would run on a machine that need not be here."""

from narrowcast._backends.base import Backend
from narrowcast._backends.cuda.schedule import CudaSchedule
from narrowcast._backends.cuda.target import cuda_target
from tests.api.harness import Substitute


class Recorder(Backend):
    def __init__(self, schedule):
        super().__init__(schedule)
        self.launches = []

    def source(self, kernel):
        raise NotImplementedError

    compile = source

    def prepare(self, launch, memory):
        return lambda operands: self.launches.append(launch)


def launches(schedule, call):
    recorder = Recorder(schedule)
    with Substitute("recorder", 0, lambda: recorder).selected():
        call()
    return recorder.launches


def lowered_kernels(schedule, call):
    return [Recorder(schedule).lowered(launch.work, launch.tiling) for launch in launches(schedule, call)]


def cuda_schedule(architecture, native=True):
    return CudaSchedule(cuda_target(architecture, native))
