"""A pytest plugin that runs those of SciPy's own tests that use a function of poolkit.ndimage, on that one.

SciPy's marks look up its own function objects, so the swap comes after collection.
"""

import inspect
import re

from scipy import ndimage

import poolkit.ndimage

OURS = {getattr(ndimage, name): getattr(poolkit.ndimage, name) for name in poolkit.ndimage.__all__}
NAMED = re.compile(rf"\b({'|'.join(poolkit.ndimage.__all__)})\b")


def pytest_collection_modifyitems(items):
    kept = []
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        swapped = {
            name: OURS[value]
            for name, value in parameters.items()
            if inspect.isfunction(value) and value in OURS
        }
        parameters.update(swapped)
        takes_others = not swapped and any(map(inspect.isfunction, parameters.values()))
        if (
            swapped
            or NAMED.search(item.name)
            or (not takes_others and NAMED.search(inspect.getsource(item.function)))
        ):
            kept.append(item)
    items[:] = kept


def pytest_collection_finish():
    for function in OURS.values():
        setattr(ndimage, function.__name__, function)
