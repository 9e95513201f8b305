"""A pyfunc that this package did not train, as a policy. A few rows show what its output means."""

import numpy as np
import pyarrow as pa

from crm_spark.cluster.arrow import collect_table
from crm_spark.config.targets import Target
from crm_spark.errors import ConfigError
from crm_spark.logs.table import Table
from crm_spark.policy.choosers import chosen, foreign_output, guess_output, load_foreign
from crm_spark.policy.outside import outside_policy
from crm_spark.policy.policy import Policy
from crm_spark.policy.spec import Actions, Chooser, PolicyError
from crm_spark.policy.vocabulary import Vocabulary

from .outside import typed_columns

TRIAL_ROWS = 200


def foreign_policy(
    name: str, settings: Target, archive: bytes, table: Table, actions: Actions, features: tuple[str, ...]
) -> Policy:
    """It reads the columns that its signature names, or else `features`, in that order."""
    try:
        schema = load_foreign(archive).metadata.get_input_schema()
    except Exception as error:
        raise ConfigError(f"The model {name!r} does not load as an MLflow pyfunc here: {error!r}") from None
    is_named = schema is not None and schema.has_input_names() and not schema.is_tensor_spec()
    columns = (
        [one.name for one in schema.inputs if one.required or table.find(one.name)] if is_named else list(features)
    )
    if not columns:
        raise ConfigError(f"The model {name!r} has no signature that names its inputs, so list them in logs.features.")
    table.require(dict.fromkeys(columns, f"the model {name!r}"))
    listed, ids = settings.actions or (), Vocabulary(actions.ids, "action")
    if unknown := [one for one, at in zip(listed, ids.positions(pa.array(listed, pa.string())), strict=True) if at < 0]:
        raise ConfigError(f"{name!r} lists the action {unknown[0]!r}, which is none of {list(actions.ids[:10])}.")
    rows = collect_table(table.frame.select(*map(table.alias, columns)).limit(TRIAL_ROWS)).rename_columns(columns)
    try:
        output = foreign_output(archive, rows)
        headers = tuple(map(str, getattr(output, "columns", ())))
        listed = listed or (headers if set(headers) <= set(actions.ids) else ())
        meaning = settings.output or guess_output(output, ids, listed)
        if meaning is None or (meaning != "labels" and not listed) or (meaning == "uplift" and len(listed) != 2):
            raise ConfigError(
                f"It is not clear what the model {name!r} returns: {np.asarray(output)[:3].tolist()}. Set `actions` to "
                "the ids that its output follows (for an uplift, the control and then the treatment), and `output` to "
                "labels, positions, probabilities, scores or uplift."
            )
        chooser = Chooser(output=meaning, output_ids=listed, columns=typed_columns(table, columns))
        policy = outside_policy(actions, chooser, archive)
        given = {column: rows[column].combine_chunks() for column in columns}
        first, again = (chosen(chooser, archive, ids, given, len(rows)) for _ in range(2))
    except PolicyError as error:
        raise ConfigError(f"{name}: {error}") from None
    if not np.allclose(first, again, atol=1e-9):
        raise ConfigError(f"The model {name!r} draws its answers at random. Have it return its probabilities instead.")
    return policy
