from gridsec.sim.devices.base import Governor, Machine, Positive, Real, Seconds
from gridsec.sim.equations.blocks import lag, lead_lag
from gridsec.sim.equations.expression import Signal


class TGOV1(Governor):
    """Steam turbine with a reheater."""

    R: Positive
    T1: Seconds
    VMAX: Real
    VMIN: Real
    T2: Seconds
    T3: Seconds
    Dt: Real

    def mechanical_power(self, machine: Machine) -> Signal:
        valve = lag(machine.pm0 - machine.speed / self.R, self.T1, self.VMIN, self.VMAX)
        return lead_lag(valve, self.T2, self.T3) - machine.speed * self.Dt
