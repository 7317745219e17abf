from gridsec.sim.devices.ieeex1 import IEEEX1


class EXDC2(IEEEX1):
    """DC exciter whose regulator is fed from the machine's terminals (IEEE 1981 type DC2)."""

    is_bus_fed = True
