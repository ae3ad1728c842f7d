"""How a file refuses sizes outside its range: by a Reshape that fails, whose name has the conditions."""

import re
from collections.abc import Sequence

NODE_PREFIX = "ortops.range."
IMPOSSIBLE_SIZE = -2
_NEEDS = ": the file needs "


def node_name(name: str, conditions: Sequence[str]) -> str:
    return name + _NEEDS + " and ".join(conditions)


def explain(error: Exception) -> None:
    """Raises a clearer error for a run that the guard has failed. ONNX Runtime's quotes the node's name."""
    if found := re.search(f"{_NEEDS}(.*?)' Status Message", str(error)):
        raise ValueError(
            f"the inputs' sizes are outside the file's range, which is {found[1]}: "
            "cut or pad the inputs to fit, or export the model from an example of such sizes"
        ) from None
