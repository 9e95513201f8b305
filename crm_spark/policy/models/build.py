"""Building the model that a spec describes, and saying which models run only in torch."""

from ..actions.space import space_of
from ..arrays import Array, namespace_of
from ..encoding.batch import Batch
from ..spec import Spec
from .additive import AdditiveTables
from .blend import Blend, Scaled
from .network import Network, Weights
from .position_based import PositionBased
from .slots import EverySlot
from .steps import StepModel
from .user_module import ModuleNetwork


class GivenProbabilities:
    """The model of a constant, a rule or a foreign model, whose encoded rows are already its probabilities."""

    def initial_weights(self, seed: int) -> Weights:
        return {}

    def __call__(self, weights: Weights, batch: Batch, training: bool = False) -> Array:
        probabilities = batch.context.dense
        xp = namespace_of(probabilities)
        is_possible = probabilities > 0.0
        # Finite, so that where its own choice is not on offer, the others share the probability.
        scores = xp.where(is_possible, xp.log(xp.where(is_possible, probabilities, 1.0)), -1e4)
        return xp.append_zeros(scores)[None]


def build_network(spec: Spec) -> Network:
    """Return the function from weights and a batch to outputs, for a policy with this spec."""
    if spec.actions.page is not None:
        return EverySlot(len(spec.actions.page.slots), build_network(spec.for_one_slot))
    if spec.chooser is not None:
        return GivenProbabilities()
    network = _innermost_network(spec)
    if spec.is_position_based:
        network = PositionBased(spec, network)
    if spec.blend:
        return Blend(spec, network)
    return network if spec.scale == 1 else Scaled(spec, network)


def _innermost_network(spec: Spec) -> Network:
    if spec.form == "effects":
        return AdditiveTables(spec)
    if spec.form == "steps":
        return StepModel(spec)
    if spec.module is not None:
        return ModuleNetwork(spec, spec.module)
    return space_of(spec.actions).network(spec)


def torch_only_part(spec: Spec) -> str | None:
    """Name, for a message, the part of a policy that only torch can run. Return None if NumPy can run it all."""
    if spec.module is not None:
        return f"the network {spec.module.class_name} from policy.module"
    # Not inherited, since a subclass may add tensor code.
    if not vars(space_of(spec.actions)).get("runs_on_any_backend"):
        return f"a policy of `kind: {spec.actions.kind}`"
    return None
