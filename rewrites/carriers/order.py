"""The carriers, in the order in which they split a value. Each may give types that a later one carries."""

from metalsafe.rewrites.carriers.carry import Carrier
from metalsafe.rewrites.carriers.complex_numbers import ComplexAsPairs
from metalsafe.rewrites.carriers.narrowing import Float64AsFloat32
from metalsafe.rewrites.carriers.small_types import Float8InFloat32, SmallIntegersInBytes

CARRIERS: list[type[Carrier]] = [Float64AsFloat32, Float8InFloat32, SmallIntegersInBytes, ComplexAsPairs]
