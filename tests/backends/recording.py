"""The kernels that a public call would run on a machine that need not be here."""

from narrowcast._backends.base import Backend
from tests.api.harness import Substitute


class Recorder(Backend):
    def __init__(self, machine):
        super().__init__(machine)
        self.launches = []

    def source(self, kernel):
        raise NotImplementedError

    compile = source

    def prepare(self, launch, memory):
        return lambda arrays, numbers: self.launches.append(launch)


def launches(machine, call):
    recorder = Recorder(machine)
    with Substitute("recorder", 0, lambda: recorder).selected():
        call()
    return recorder.launches


def lowered_kernels(machine, call):
    return [Recorder(machine).lowered(launch.work, launch.tiling) for launch in launches(machine, call)]
