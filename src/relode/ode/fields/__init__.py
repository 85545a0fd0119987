"""The built-in fields, by the stable kind under which configs and checkpoints name them."""

from relode.ode.fields.antisymmetric import AntisymmetricField
from relode.ode.fields.base import ControlledField
from relode.ode.fields.conv import ConvField
from relode.ode.fields.hamiltonian import HamiltonianField
from relode.ode.fields.layer import LayerField
from relode.ode.fields.mlp import MLPField

FIELDS: dict[str, type[ControlledField]] = {
    "layer": LayerField,
    "mlp": MLPField,
    "antisymmetric": AntisymmetricField,
    "hamiltonian": HamiltonianField,
    "conv": ConvField,
}
