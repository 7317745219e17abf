from gridsec.sim.devices.esdc1a import ESDC1A


class ESDC2A(ESDC1A):
    """Type DC1A with its regulator fed from the machine's terminals (IEEE 1992 type DC2A)."""

    is_bus_fed = True
